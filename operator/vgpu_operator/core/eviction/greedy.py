"""Seats a request pod by pod, evicting from the earliest tiers that help."""

from collections.abc import Callable, Iterator, Sequence

from vgpu_operator.core import placing
from vgpu_operator.core.eviction import devices
from vgpu_operator.core.eviction.relief import Relief
from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.placing import Effort, Seat
from vgpu_operator.core.pods import Pod
from vgpu_operator.core.search import Search
from vgpu_operator.core.sharing import units
from vgpu_operator.core.sharing.units import Bucket, Unit

_NODES_COMPARED = 16


class Greedy:
    """Changes the ledger, so it belongs inside a trial."""

    def __init__(
        self,
        ledger: Ledger,
        tiers: Iterator[list[Bucket]],
        *,
        effort: Effort,
        may_take: Callable[[Unit], bool] = lambda unit: True,
        may_add: Callable[[Sequence[Unit]], bool] = lambda victims: True,
    ) -> None:
        """`may_take` judges a unit by itself, and `may_add` the whole set of victims."""
        self.victims: list[Unit] = []
        self._ledger = ledger
        self._tiers = tiers
        self._may_take = may_take
        self._may_add = may_add
        self._effort = effort
        self._relief = Relief(ledger)

    def seat_all(self, pods: Sequence[Pod], budget: int | None) -> list[Seat] | None:
        seats: list[Seat] = []
        compared = max(1, _NODES_COMPARED // len(pods))
        for pod in placing.in_order(pods):
            found = placing.place(self._ledger, [pod], budget, self._effort)
            if (seat := found[0] if found else self._make_room(pod, budget, compared)) is None:
                return None
            self._ledger.book(seat.booking)
            seats.append(seat)
            budget = None if budget is None else budget - seat.charge
        return seats

    def _make_room(self, pod: Pod, budget: int | None, compared: int) -> Seat | None:
        while self._effort.left > 0:
            if rows := self._relief.promising(pod.shape, compared):
                if seat := self._try_nodes(pod, budget, rows):
                    return seat
                self._relief.give_up(pod.shape, rows)
            elif tier := next(self._tiers, None):
                for bucket in tier:
                    self._relief.admit(bucket)
            else:
                break
        return None

    def _try_nodes(self, pod: Pod, budget: int | None, rows: list[int]) -> Seat | None:
        options = []
        for host in [self._ledger.nodes.hosts[row] for row in rows]:
            self._effort.left -= 1
            allowed = filter(self._may_take, self._relief.units_on(host.name))
            stakes = devices.stakes_on(host, allowed)
            if stakes and (chosen := devices.choose(host, pod.shape, stakes)) is not None:
                options.append((devices.price_of(chosen), host.name, chosen, list(stakes)))
        for _, node, chosen, everyone in sorted(options, key=lambda option: option[:2]):
            if seat := self._evict_for(pod, budget, node, chosen):
                return seat
            # Something besides room is in the way, such as a port or an anti-affinity.
            fewest = self._fewest(pod, budget, node, everyone) if everyone != chosen else []
            if fewest and (seat := self._evict_for(pod, budget, node, fewest)):
                return seat
        return None

    def _evict_for(
        self, pod: Pod, budget: int | None, node: str, chosen: list[Unit]
    ) -> Seat | None:
        mark = self._ledger.mark()
        if self._may_add([*self.victims, *chosen]) and (
            seat := self._seat_without(pod, budget, node, chosen)
        ):
            self.victims += chosen
            return seat
        self._ledger.restore(mark)
        return None

    def _fewest(self, pod: Pod, budget: int | None, node: str, everyone: list[Unit]) -> list[Unit]:
        def is_enough(evicted: list[Unit]) -> bool:
            with self._ledger.trial():
                return self._seat_without(pod, budget, node, evicted) is not None

        needed = everyone if is_enough(everyone) else []
        for unit in reversed(needed):
            if is_enough(fewer := [other for other in needed if other is not unit]):
                needed = fewer
        return needed

    def _seat_without(
        self, pod: Pod, budget: int | None, node: str, evicted: list[Unit]
    ) -> Seat | None:
        self._effort.left -= 1
        for member in units.members_of(evicted):
            self._ledger.release(member.uid)
        fit = next(Search(self._ledger, pod.shape, budget).fits(only=node), None)
        return placing.seat_of(self._ledger, pod, *fit[:3]) if fit else None
