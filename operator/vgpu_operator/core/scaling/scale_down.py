"""Finds the nodes whose slices fit on the others, GPU by GPU, and says why the rest must stay."""

from collections.abc import Sequence

import msgspec

from vgpu_api import autoscaling
from vgpu_operator.core import pacing
from vgpu_operator.core.model.allocations import Allocation, Owner, State
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.core.model.scaling import Marks
from vgpu_operator.core.moves import successors
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.preemption import min_runtime
from vgpu_operator.core.preemption.units import Unit
from vgpu_operator.core.scaling.rehearsal import Rehearsal
from vgpu_operator.core.scaling.scale_up import Waiting

MOST_DRAINING = 32

AWAITED = "room on it is reserved, or is for a pod that waits"
NO_ROOM = "its slices do not all fit on other nodes"
NEEDED = "the slices of a node that may go need room on it"
NOT_YET = "other nodes go first"
IN_GANG = "it runs a member of a gang"
PROTECTED = "it runs a non-preemptible pod"
YOUNG = "it runs a pod that is within its queue's minRuntime"
CONTESTED = "it runs a pod whose share of a limit or a quota would go to one that waits"
IRREPLACEABLE = "it runs a pod that no controller would replace as it is"

_NOT_OURS = (Owner.FOREIGN_POD, Owner.STATIC_POD)
_GOING = ("ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")
_FILLS_A_NODE = Footprint(resources=(("pods", 2**40),))


class ScaleDown:
    """Empties one node after another, so that no two count on the same room."""

    def __init__(self, rehearsal: Rehearsal, waiting: Sequence[Waiting]) -> None:
        self._rehearsal = rehearsal
        self._ledger = rehearsal.ledger
        self._usage = rehearsal.cache.queue_usage
        self._destinations: set[str] = set()
        over_limit = {w.request.requester.queue for w in waiting if w.code is Code.OVER_LIMIT}
        paths = map(self._usage.tree.path, over_limit)
        self._full_queues = {queue.name for path in paths for queue in path if queue.limits}
        self._full_namespaces = {w.request.namespace for w in waiting if w.code is Code.OVER_QUOTA}

    def marks(self) -> dict[str, Marks]:
        nodes = self._rehearsal.autoscaled()
        kept = {info.name: self._obstacle_on(info) for info in nodes}
        draining = 0
        for info in sorted((each for each in nodes if not kept[each.name]), key=self._order):
            pods = self._residents(info)
            if info.name in self._destinations:
                kept[info.name] = NEEDED
            elif pods and draining >= MOST_DRAINING:
                kept[info.name] = NOT_YET
            elif self._empty(info.name, pods):
                draining += bool(pods)
            else:
                kept[info.name] = NO_ROOM
        return {
            info.name: Marks(info.node.labels[autoscaling.TEMPLATE], kept=kept[info.name])
            for info in nodes
            if info.node
        }

    def _residents(self, info: NodeInfo) -> list[Allocation]:
        """Our pods that would need another node. The autoscaler judges those of others."""
        pacing.checkpoint()
        return [
            self._usage.members.get(each.uid, each)
            for each in info.allocations.values()
            if each.owner not in _NOT_OURS and each.state is not State.STUCK and not each.is_daemon
        ]

    def _order(self, info: NodeInfo) -> tuple[object, ...]:
        """Empty nodes go first, and then those that were spare, so that the answer is stable."""
        taints = {each.key for each in info.node.taints} if info.node else set()
        charges = [pod.charge for pod in self._residents(info)]
        is_going, is_spare = not taints.isdisjoint(_GOING), autoscaling.SPARE.key in taints
        return bool(charges), not is_going, not is_spare, sum(charges), info.name

    def _obstacle_on(self, info: NodeInfo) -> str:
        """Why its pods may not be evicted, wherever they would fit."""
        pods, now = self._residents(info), self._rehearsal.cache.server_time()
        if any(not pod.is_bound for pod in pods):
            return AWAITED
        for pod in pods:
            gang = self._usage.gang(pod.membership.gang)
            if gang and max(len(gang), self._usage.minimum_of(gang).size) > 1:
                return IN_GANG
            if pod.membership.protected:
                return PROTECTED
            if not (pod.lineage and pod.shape):
                return IRREPLACEABLE
            queues = {queue.name for queue in self._usage.tree.path(pod.queue)}
            if queues & self._full_queues or pod.namespace in self._full_namespaces:
                return CONTESTED
            if now < min_runtime.protected_until(self._usage.tree, Unit((pod,), 0), asked=now):
                return YOUNG
        return ""

    def _empty(self, node: str, pods: Sequence[Allocation]) -> bool:
        """Moves its pods for good, and closes it, if they fit elsewhere.

        Their successors come in no set order, so they must fit smallest first too.
        """
        ledger, closed = self._ledger, _closure_of(node)
        ordered = sorted(pods, key=lambda pod: (pod.charge, pod.uid))
        moved: list[Allocation] = []
        for order in (ordered, ordered[::-1])[: len(pods)]:
            with ledger.without(pod.uid for pod in pods):
                ledger.book(closed)
                moved = []
                for pod in order:
                    if (successor := self._place_successor_of(pod)) is None:
                        return False
                    ledger.book(successor)
                    moved.append(successor)
        for pod in pods:
            ledger.release(pod.uid)
        for allocation in closed, *moved:
            ledger.book(allocation)
        self._destinations.update(each.node for each in moved)
        return True

    def _place_successor_of(self, pod: Allocation) -> Allocation | None:
        usage = self._usage
        pod = msgspec.structs.replace(pod, successor=pod.shape)
        if (request := successors.request_for(usage, pod)) is None:
            return None
        headroom = successors.headroom_for(usage, request, pod, gone=[pod], come=[])
        placements = Placer(self._ledger, request, self._rehearsal.policy).place(headroom)
        return placements[0].allocation if placements else None


def _closure_of(node: str) -> Allocation:
    return Allocation(
        uid=f"closure of {node}",
        name="",
        owner=Owner.STATIC_POD,
        state=State.FENCED,
        node=node,
        footprint=_FILLS_A_NODE,
    )
