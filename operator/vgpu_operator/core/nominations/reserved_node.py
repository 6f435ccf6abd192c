"""What one node can give one reservation, and who would have to go for that."""

import collections
import functools
from collections.abc import Collection, Iterable, Iterator, Sequence

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.reservations import SHARED_RESOURCES, Reservation
from vgpu_operator.core.nominations.borrowers import Borrowers, Loan


class ReservedNode:
    """One node as one reservation sees it. Pods that are leaving anyway do not count."""

    def __init__(
        self,
        cache: Cache,
        borrowers: Borrowers,
        node: NodeInfo,
        reservation: Reservation,
        neighbours: Sequence[tuple[Reservation, Collection[str]]],
    ) -> None:
        """`neighbours` has the GPUs here of the other reservations that overlap it in time."""
        self._node = node
        self._neighbours = neighbours
        self._borrowers = borrowers
        self._loans: dict[str, Loan] = {}
        self._strangers: list[Allocation] = []
        self._owned: set[str] = set()
        members = cache.queue_usage.members
        for uid in node.allocations:
            if (pod := members.get(uid)) and pod.is_charged:
                if borrowers.owns(pod.queue, reservation):
                    self._owned.update(pod.loads)
                else:
                    self._strangers.append(pod)
                    self._loans[uid] = borrowers.loan_of(pod, reservation)

    def usable(self, gpus: Iterable[Gpu], held: Collection[str]) -> list[Gpu]:
        """Those of the GPUs that can be cleared, and given their CPU and RAM. The best is first."""
        protected = [pod for pod in self._strangers if self._stays(pod, held)]
        blocked = {uuid for pod in protected for uuid in pod.loads}
        found = sorted(
            (gpu for gpu in gpus if gpu.uuid not in blocked),
            key=lambda gpu: (gpu.uuid not in held, self.loss([gpu.uuid]), gpu.index),
        )
        while found and protected and self._lacking(len(found), protected):
            found.pop()
        return found

    def loss(self, uuids: Collection[str]) -> tuple[int, int, int]:
        """Sorts by the pods that could not be gone in time, then by the work that is lost.

        GPUs on which the owner runs already come first among equals.
        """
        loans = {loan for uuid in uuids for loan in self._loans_by_gpu.get(uuid, ())}
        late = sum(loan.due < self._borrowers.now for loan in loans)
        return late, sum(loan.unit.lost for loan in loans), -len(self._owned.intersection(uuids))

    def in_the_way(self, uuids: Collection[str]) -> list[Loan]:
        """The loans on these GPUs, and as many others as it takes to free their CPU and RAM."""
        loans = dict.fromkeys(loan for uuid in uuids for loan in self._loans_by_gpu.get(uuid, ()))
        going = {each.uid for loan in loans for each in loan.unit.members}
        staying = [pod for pod in self._strangers if pod.uid not in going]
        staying.sort(key=self._value)
        while lacking := self._lacking(len(uuids), staying):
            helpful = (p for p in self._outsiders(staying) if lacking & _requests([p]).keys())
            if (pod := next(helpful, None)) is None:
                break
            loans[loan := self._loans[pod.uid]] = None
            staying = [each for each in staying if each not in loan.unit.members]
        return list(loans)

    def _stays(self, pod: Allocation, held: Collection[str]) -> bool:
        """Whether the pod cannot be cleared. A nomination on GPUs already `held` always can."""
        is_intruder = pod.is_tentative and not pod.loads.keys().isdisjoint(held)
        return self._loans[pod.uid].protection is not None and not is_intruder

    def _value(self, pod: Allocation) -> tuple[object, ...]:
        unit, _, protection = self._loans[pod.uid]
        return protection is not None, unit.priority, unit.lost, unit.order

    def _lacking(self, count: int, strangers: Sequence[Allocation]) -> set[str]:
        """The resources of which these pods leave less than the share of so many GPUs."""
        share, needed = self._node.share_of, _requests(self._outsiders(strangers))
        for other, uuids in self._neighbours:
            theirs = _requests(p for p in strangers if self._borrowers.owns(p.queue, other))
            needed.update({r: max(theirs[r], share(r, len(uuids))) for r in SHARED_RESOURCES})
        all_gpus = self._node.gpu_count
        return {r for r in SHARED_RESOURCES if needed[r] + share(r, count) > share(r, all_gpus)}

    def _outsiders(self, pods: Iterable[Allocation]) -> Iterator[Allocation]:
        """Those that own none of the reservations here."""
        owns = self._borrowers.owns
        return (p for p in pods if not any(owns(p.queue, other) for other, _ in self._neighbours))

    @functools.cached_property
    def _loans_by_gpu(self) -> dict[str, list[Loan]]:
        loans: dict[str, list[Loan]] = {}
        for pod in self._strangers:
            for uuid in pod.loads:
                loans.setdefault(uuid, []).append(self._loans[pod.uid])
        return loans


def _requests(pods: Iterable[Allocation]) -> collections.Counter[str]:
    total = collections.Counter[str]()
    for pod in pods:
        total.update(dict(pod.footprint.resources))
    return +total
