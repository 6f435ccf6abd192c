"""The cluster of a replay: the planner, with controllers and kubelets that act at once."""

import msgspec

from vgpu_cli.replay.traces import Nodes
from vgpu_operator.core.decisions import Bind, Nominate, Unschedulable
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.planner import Planner

_BETWEEN_ARRIVALS_S = 60  # Only the limits on moves depend on time.


class Cluster:
    """Takes the arrivals and departures of a script. A pod's lineage is its UID in the script."""

    def __init__(self, policy: Policy, nodes: Nodes, *, moves: bool) -> None:
        self.placed: dict[str, Allocation] = {}
        """By lineage, where each pod went last."""
        self.moves = 0
        self._allows_moves = moves
        self._now = 0
        self._planner = Planner(policy, clock=lambda: self._now, server_clock=lambda: self._now)
        for name, (node, inventory) in nodes.items():
            self._planner.set_node(name, node)
            self._planner.set_inventory(name, inventory)

    def arrive(self, pod: PendingPod) -> bool:
        """Returns whether the pod is placed. One that is refused does not try again."""
        planner = self._planner
        self._now += _BETWEEN_ARRIVALS_S
        planner.pod_pending(msgspec.structs.replace(pod, lineage=pod.uid))
        match decision := planner.step():
            case Bind():
                self._bind(decision)
            case Nominate():
                self._move(decision)
            case Unschedulable(error=Exception() as error):
                raise error
        if pod.uid not in self.placed:
            planner.pod_withdrawn(pod.uid)
        return pod.uid in self.placed

    def depart(self, lineage: str) -> None:
        if allocation := self.placed.get(lineage):
            self._planner.bound_pod_gone(allocation.uid)

    def _bind(self, decision: Bind) -> None:
        [(pod, allocation)] = decision.placements
        self.placed[pod.lineage] = allocation
        if self._allows_moves:
            bound = msgspec.structs.replace(
                allocation,
                state=State.BOUND,
                started=self._now,
                lineage=pod.lineage,
                successor=pod.shape,
                replaces=self._planner.view.predecessor_of(pod.uid),
            )
            self._planner.pod_seen(bound)

    def _move(self, decision: Nominate) -> None:
        planner = self._planner
        planner.nomination_recorded(decision.id)
        for pod, *_ in decision.victims:
            assert pod.successor, "with one priority and one queue, nobody is preempted"
            self.moves += 1
            planner.bound_pod_gone(pod.uid)
            uid = f"successor-{self.moves}"
            planner.pod_pending(
                PendingPod(uid=uid, name=pod.name, shape=pod.successor, lineage=pod.lineage)
            )
        unbound = len(decision.victims) + 1
        while unbound:
            step = planner.step()
            assert step, "a move has left a pod without a place"
            if isinstance(step, Bind):
                self._bind(step)
                unbound -= 1
