"""Tells a gang's earlier runs from its present one, since the name of a gang can be used again."""

import collections
from collections.abc import Sequence

import msgspec

from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.pods import Membership, PendingPod

Pod = PendingPod | Allocation
Maker = tuple[str, str]
"""The UID of a pod's controller, or else that of the bare pod itself."""


class GangRuns:
    """Takes the succeeded pods of an earlier run out of their gang."""

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._joined: dict[str, set[Maker]] = {}
        """By gang, the makers of the pods that were seen beside a running one. They are its run."""

    def forget_all(self) -> None:
        self._joined.clear()

    def review(self, gang: str, waiting: Sequence[PendingPod]) -> None:
        placed = self._cache.queue_usage.gang(gang)
        succeeded = [member for member in placed if member.state is State.SUCCEEDED]
        alive: list[Pod] = [*waiting, *(m for m in placed if m.state is not State.SUCCEEDED)]
        if alive and succeeded and (earlier := self._earlier(gang, alive, succeeded)):
            for member in earlier:
                self._cache.set(msgspec.structs.replace(member, membership=Membership()))
            self._joined.pop(gang, None)
        if any(member.is_charged for member in self._cache.queue_usage.gang(gang)):
            controllers = {maker for maker in self._joined.get(gang, ()) if maker[0]}
            self._joined[gang] = controllers.union(map(_maker_of, alive))
        elif gang not in self._cache.queue_usage.by_gang:
            self._joined.pop(gang, None)

    def _earlier(
        self, gang: str, alive: list[Pod], succeeded: list[Allocation]
    ) -> list[Allocation]:
        by_controller: dict[str, list[Allocation]] = collections.defaultdict(list)
        for member in succeeded:
            by_controller[member.membership.controller].append(member)
        controllers = {pod.membership.controller for pod in alive}
        if not self._goes_on(gang, alive, succeeded):
            # A bare pod that joins a few succeeded ones most likely replaces one that failed.
            all_bare = controllers == by_controller.keys() == {""}
            return succeeded if not all_bare or self._is_whole(succeeded) else []
        # The Jobs of a CronJob can overlap, and each is a whole gang by itself.
        runs = (run for uid, run in by_controller.items() if uid not in controllers)
        return [member for run in runs if self._is_whole(run) for member in run]

    def _goes_on(self, gang: str, alive: list[Pod], succeeded: list[Allocation]) -> bool:
        """Whether any pod that is alive belongs to the same run as the succeeded ones."""
        makers = {*self._joined.get(gang, ()), *map(_maker_of, succeeded)}
        last_start = max(member.started for member in succeeded)
        return any(_maker_of(pod) in makers or pod.created < last_start for pod in alive)

    def _is_whole(self, run: list[Allocation]) -> bool:
        return (
            0
            < self._cache.queue_usage.declared_by(each.membership for each in run).size
            <= len(run)
        )


def _maker_of(pod: Pod) -> Maker:
    controller = pod.membership.controller
    return controller, "" if controller else pod.uid
