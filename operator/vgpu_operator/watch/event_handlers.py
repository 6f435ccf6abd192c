"""Feeds the planner with what the API server says."""

import secrets
from collections.abc import Callable, Iterable
from typing import NamedTuple

import msgspec

from vgpu_api import autoscaling, fences, holds, moves, names, slices
from vgpu_api.client.events import Event, Subject
from vgpu_api.errors import InvalidError
from vgpu_api.holds import HoldRecord
from vgpu_api.k8s import objects, pods
from vgpu_api.k8s.objects import Body
from vgpu_api.slices import Assignment
from vgpu_api.vgpunodes import Report, VGPUNode
from vgpu_operator.core.model.allocations import State
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.reasons import Code, Diagnosis
from vgpu_operator.core.planner import Planner
from vgpu_operator.parsing import nodes as parse_nodes
from vgpu_operator.parsing import pods as parse_pods
from vgpu_operator.parsing.dialects.options import DEFAULT, DialectOptions
from vgpu_operator.parsing.owners import Chain
from vgpu_operator.watch.agent_pods import AgentPods
from vgpu_operator.watch.gang_pods import GangPods
from vgpu_operator.watch.owners import Owners
from vgpu_operator.watch.resized_pods import ResizedPods
from vgpu_operator.watch.resource_claims import ResourceClaims
from vgpu_operator.watch.translated_pods import TranslatedPods


class Pending(NamedTuple):
    """A pod without a node, as last seen."""

    subject: Subject
    version: str
    created: str
    condition: objects.Condition | None
    pod: PendingPod | None  # None while it is gated or invalid, or its owners are unread.
    nominated: bool
    record: HoldRecord | None


class Listener:
    """Hears of what may need a write. This one ignores it, as a command that only looks must."""

    def pod_seen(self, uid: str, diagnosis: Diagnosis | None) -> None: ...
    def pod_stopped_waiting(self, uid: str) -> None: ...
    def warn(self, event: Event) -> None: ...


class EventHandlers:
    """Turns each watch event into a planner event, and keeps what later writes need of it."""

    def __init__(
        self, planner: Planner, aliases: Iterable[str] = (), dialects: DialectOptions = DEFAULT
    ) -> None:
        self.planner = planner
        self.dialects = dialects
        self.schedulers = frozenset([names.SCHEDULER, *aliases])
        self.pending: dict[str, Pending] = {}
        self.vgpunodes: dict[str, VGPUNode] = {}
        self.listener = Listener()
        self.owners = Owners()
        self.agents = AgentPods(self._agent_changed)
        self.translated = TranslatedPods()
        self.resized = ResizedPods()
        self.claims = ResourceClaims(planner, self.pending_pod, self.bound_pod)
        self.gang_pods = GangPods(planner.view)
        self.on_report: Callable[[str, Report], None] = lambda node, report: None
        self._assignments: dict[str, Assignment] = {}
        self._complained_of: set[str] = set()

    def begin_term(self, wake: Callable[[], object] = lambda: None) -> None:
        """Has the planner take up the holds, fences and moves that are recorded in the cluster."""
        held = [each.record for each in self.pending.values() if each.record]
        fenced = {name: fences.on_node(source) for name, source in self.vgpunodes.items()}
        moving = {name: moves.on_node(source) for name, source in self.vgpunodes.items()}
        self.planner.set_gang_notes(self.gang_pods.notes())
        self.planner.begin_term(held, fenced, moving, term=secrets.token_hex(4), wake=wake)

    def is_news(self, uid: str, version: str) -> bool:
        """Whether this version of a pending pod is unknown, and the pod is not bound by now."""
        known = self.pending.get(uid)
        return known.version != version if known else not self.planner.view.is_placed(uid)

    def pending_pod(self, source: pods.Pod) -> None:
        uid = source.metadata.uid
        ours = source.spec.scheduler_name in self.schedulers
        if source.metadata.deletion_timestamp or source.finished or not ours:
            self.pending_pod_gone(uid)
            return
        self.translated.seen(source)
        if source.spec.resource_claims:
            self.claims.pending_seen(source)
        pod = diagnosis = None
        try:
            owners = self.owners.of_pending(source, self.pending_pod)
            if owners is not None and not source.spec.scheduling_gates:
                pod = self.parse_waiting(source, owners)
        except InvalidError as error:
            diagnosis = Diagnosis(Code.INVALID, f"Cannot be placed as written: {error}")
        seen = source.status.condition("PodScheduled")
        self.pending[uid] = Pending(
            subject=Subject.of("Pod", source),
            version=source.metadata.resource_version,
            created=source.metadata.creation_timestamp or "",
            condition=seen and objects.Condition(seen.type, seen.status, seen.reason, seen.message),
            pod=pod,
            nominated=bool(source.status.nominated_node_name),
            record=holds.of_pod(source),
        )
        if pod:
            self.planner.pod_pending(pod)
        else:
            self.planner.pod_withdrawn(uid)
        self.gang_pods.seen(source, pod.membership if pod else None)
        self.listener.pod_seen(uid, diagnosis)

    def parse_waiting(self, source: pods.Pod, owners: Chain = ()) -> PendingPod | None:
        """Raises InvalidError. It returns None for a pod whose claims are not known yet."""
        pod = parse_pods.waiting(source, owners)
        return self.claims.of_pending(source, pod) if source.spec.resource_claims else pod

    def pending_pod_gone(self, uid: str) -> None:
        """The pod may have been bound rather than deleted, so this frees nothing."""
        if self.pending.pop(uid, None):
            self.owners.forget(uid, self.pending_pod)
            self.planner.pod_withdrawn(uid)
            self.claims.pending_gone(uid)
            self.gang_pods.stopped_waiting(uid)
            self.listener.pod_stopped_waiting(uid)
            if not self.planner.view.is_placed(uid):
                self.translated.gone(uid)

    def foreign_pending_pod(self, source: pods.Pod) -> None:
        scheduler = source.spec.scheduler_name
        is_foreign = scheduler not in self.schedulers and scheduler != autoscaling.STAND_INS
        if is_foreign and (rival := parse_pods.rival(source)):
            self.planner.rival_seen(rival)
        else:
            self.planner.rival_gone(source.metadata.uid)

    def bound_pod(self, source: pods.Pod) -> None:
        self.agents.seen(source)
        assignment = self._assignment_of(source)
        if resized := self.resized.seen(source, assignment) if assignment.containers else None:
            assignment = resized.assignment
        ours = assignment.containers or source.spec.scheduler_name in self.schedulers
        if ours:
            self.translated.seen(source)
        owners = self.owners.of_placed(source, self.bound_pod) if ours else ()
        allocation = parse_pods.bound(source, assignment if ours else None, owners)
        if ours and self.planner.autoscaling:
            known = self.planner.view.allocations.get(allocation.uid)
            shape = parse_pods.shape_of_bound(source, owners, known.shape if known else None)
            allocation = msgspec.structs.replace(allocation, shape=shape)
        wish = resized.wish if resized else None
        if source.spec.resource_claims:
            allocation, wish = self.claims.of_bound(source, allocation, wish)
        self.planner.pod_seen(allocation, wish)
        if ours:
            self.gang_pods.seen(source, allocation.membership)
        self.pending_pod_gone(source.metadata.uid)

    def bound_pod_gone(self, uid: str) -> None:
        self.agents.gone(uid)
        self.resized.gone(uid)
        self.claims.bound.gone(uid)
        self.translated.gone(uid)
        self.owners.forget(uid, self.bound_pod, may_have_changed=True)
        self.gang_pods.gone(uid)
        self._complained_of.discard(uid)
        self._assignments.pop(uid, None)
        self.pending_pod_gone(uid)
        self.planner.bound_pod_gone(uid)

    def succeeded_pod(self, source: pods.Pod) -> None:
        is_known = self.planner.view.state_of(source.metadata.uid) is State.SUCCEEDED
        if source.metadata.deletion_timestamp and not is_known:
            return  # It exited with 0 when it was told to stop, and its work is not done.
        owners = self.owners.of_placed(source, self.succeeded_pod)
        if allocation := parse_pods.succeeded(source, owners):
            self.planner.pod_seen(allocation)

    def succeeded_pod_gone(self, uid: str) -> None:
        self.owners.forget(uid, self.succeeded_pod)
        self.planner.succeeded_pod_gone(uid)

    def node(self, source: objects.Node) -> None:
        is_down = self.agents.is_down_on(source.key)
        self.planner.set_node(source.key, parse_nodes.node(source, agent_is_down=is_down))

    def node_gone(self, name: str) -> None:
        self.planner.set_node(name, None)

    def vgpunode_body(self, body: Body) -> None:
        known = self.vgpunodes.get(body["metadata"]["name"])
        if known and known.metadata.resource_version == body["metadata"]["resourceVersion"]:
            return
        try:
            source = msgspec.convert(body, VGPUNode)
            inventory = parse_nodes.inventory(source)
        except msgspec.ValidationError as error:
            source = VGPUNode(msgspec.convert(body["metadata"], objects.Metadata))
            inventory = parse_nodes.unusable(str(error))
        name = source.key
        if inventory.problem and inventory != self.planner.view.node(name).inventory:
            subject = Subject.of("VGPUNode", source)
            self.listener.warn(
                Event(subject, "InvalidVGPUNode", f"No slices go here: {inventory.problem}")
            )
        before, self.vgpunodes[name] = self.vgpunodes.get(name), source
        self.planner.set_inventory(name, inventory)
        if before is None or source.status.load != before.status.load:
            self.planner.set_load(name, source.status.load.percent)
        if before is None or source.status.resizes != before.status.resizes:
            self.planner.set_resize_reports(name, source.status.resizes)
        # A report that was there before we were may be from an agent that has since died.
        for report in source.status.reports:
            if before and report not in before.status.reports:
                self.on_report(name, report)

    def vgpunode_gone(self, name: str, uid: str) -> None:
        # Events of a deleted object and of its successor arrive in any order.
        if name in self.vgpunodes and self.vgpunodes[name].metadata.uid == uid:
            del self.vgpunodes[name]
            self.planner.set_inventory(name, None)
            self.planner.set_resize_reports(name, None)

    def namespace(self, source: objects.Object) -> None:
        self.planner.set_namespace(source.key, source.metadata.labels)

    def namespace_gone(self, name: str) -> None:
        self.planner.set_namespace(name, {})

    def _agent_changed(self, name: str) -> None:
        if node := self.planner.view.node(name).node:
            is_down = self.agents.is_down_on(name)
            self.planner.set_node(name, msgspec.structs.replace(node, agent_is_down=is_down))

    def _assignment_of(self, source: pods.Pod) -> Assignment:
        """Editing the annotation moves no container, so the slices first seen stay booked."""
        uid = source.metadata.uid
        try:
            assignment = self._assignments.get(uid) or slices.assignment_of(source)
        except InvalidError as error:
            if uid not in self._complained_of:
                self._complained_of.add(uid)
                self.listener.warn(Event(Subject.of("Pod", source), "InvalidSlices", str(error)))
            return Assignment(1, uid, {})
        if assignment.containers:
            self._assignments[uid] = assignment
        return assignment
