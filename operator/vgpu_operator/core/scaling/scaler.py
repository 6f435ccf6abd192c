"""Reviews the cluster for an autoscaler, apart from the scheduling cycle and only when asked."""

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from vgpu_api import autoscaling, names
from vgpu_api.autoscaling import Autoscaler, Autoscaling
from vgpu_api.k8s.objects import Taint
from vgpu_api.k8s.selectors import Requirement
from vgpu_operator.core import pacing
from vgpu_operator.core.background import Background, Result, Task
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Node
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.core.model.scaling import HOSTNAME, Marks, Outlook, StandIn
from vgpu_operator.core.nominations.fences import Fences
from vgpu_operator.core.placement.packing.policy import Policy
from vgpu_operator.core.queue.scheduling_queue import SchedulingQueue
from vgpu_operator.core.scaling.rehearsal import Rehearsal
from vgpu_operator.core.scaling.scale_down import ScaleDown
from vgpu_operator.core.scaling.scale_up import MOST_STAND_INS_OF_A_QUEUE, ScaleUp, Waiting
from vgpu_operator.core.scaling.template_fits import TemplateFits
from vgpu_operator.core.timers import Timers

PATIENCE_S = 1800
"""For so long a gang may keep nodes while it waits for more, and for so long it then rests."""
_CAP_PATIENCE_S = 300
_LEAST_PRIORITY = -10  # Below this, Cluster Autoscaler adds no node for a pod either.
_NO_NODE_HELPS = (Code.INVALID, Code.VOLUME_NOT_READY, Code.CLAIM_NOT_READY)
_CLOSED = Taint(autoscaling.STARTING.key, "NoSchedule")


class _Findings(NamedTuple):
    """What a review's work came to."""

    up: ScaleUp
    marks: dict[str, Marks]
    lookalikes: dict[str, frozenset[str]]
    error: Exception | None


@dataclasses.dataclass(eq=False, kw_only=True)
class Scaler:
    """Starts each review, and remembers what one must know of those before it."""

    settings: Autoscaling
    cache: Cache
    policy: Policy
    queue: SchedulingQueue
    fences: Fences
    background: Background
    timers: Timers

    def __post_init__(self) -> None:
        self._fits = TemplateFits(self.settings.node_templates)
        self._rests_until: dict[Hashable, float] = {}
        self._gathering_since: dict[str, float] = {}
        self._ready_since: dict[str, float] = {}
        self._shunned: dict[str, frozenset[str]] = {}

    def closed_while_starting(self, node: Node) -> Node:
        """Closes a new node to our pods. It opens only once their stand-ins have gone."""
        if _CLOSED in node.taints:
            return node
        is_new = autoscaling.TEMPLATE in node.labels and autoscaling.STARTED not in node.labels
        if is_new or any(each.key == _CLOSED.key for each in node.taints):
            return msgspec.structs.replace(node, taints=(*node.taints, _CLOSED))
        return node

    def review(self, on_done: Callable[[Outlook | None], object]) -> None:
        """`on_done` gets None where the review was abandoned."""
        now = self.timers.now()
        self._rests_until = {key: end for key, end in self._rests_until.items() if now < end}
        review = _Review(self, list(self._waiting()), dict(self._new_nodes()), on_done)
        self.background.run(review, pods=len(self.cache.allocations) + len(self.queue.entry_of))

    def _waiting(self) -> Iterator[Waiting]:
        """The refused entries. A request that can evict or move pods is not among them."""
        entries = (each for each in self.queue.refused() if each.told and not each.nominated)
        for entry in sorted(entries, key=lambda each: each.order):
            assert entry.told
            is_helpless = entry.told.code in _NO_NODE_HELPS
            if not is_helpless and entry.requester.priority >= _LEAST_PRIORITY:
                request = entry.request._replace(pods=list(entry.request.pods))
                behind = [] if entry.together else entry.pods[1 : 2 * MOST_STAND_INS_OF_A_QUEUE]
                yield Waiting(request, behind, self.fences.as_seen_by(entry), entry.told.code)

    def _new_nodes(self) -> Iterator[tuple[str, Marks]]:
        """The closed nodes. Each is starting until it takes slices, and has a while for its cap."""
        now, before = self.timers.now(), self._ready_since
        self._ready_since = {}
        for name, info in self.cache.ledger.node_infos.items():
            if info.node and _CLOSED in info.node.taints:
                is_starting = bool(info.unready)
                if not is_starting and info.inventory and info.inventory.awaits_cap:
                    self._ready_since[name] = before.get(name, now)
                    is_starting = now < self._ready_since[name] + _CAP_PATIENCE_S
                yield name, Marks(self._template_of(info), is_starting)

    def _template_of(self, info: NodeInfo) -> str:
        """Its label, or else the template that it resembles, since a group may set no label."""
        assert info.node
        models = [gpu.model for gpu in info.gpus]
        like = (t.name for t in self.settings.node_templates if t.describes(models, info.pool))
        return info.node.labels.get(autoscaling.TEMPLATE) or next(like, "")

    def _work(
        self, cache: Cache, waiting: Sequence[Waiting], new: Mapping[str, Marks]
    ) -> _Findings:
        opening = {name: marks.template for name, marks in new.items() if not marks.is_starting}
        rehearsal = Rehearsal(cache, self.policy, opening)
        up = ScaleUp(rehearsal, self._fits, self._rests_until)
        error = None
        for each in waiting:
            try:
                up.deal_with(each)
            except Exception as failure:  # One odd pod must not keep nodes from the others.
                error = failure
        lookalikes = _lookalikes(cache, rehearsal, up.stand_ins)
        return _Findings(up, {**new, **ScaleDown(rehearsal, waiting).marks()}, lookalikes, error)

    def _finish(self, findings: _Findings, cpu_s: float) -> Outlook:
        now, up = self.timers.now(), findings.up
        self._rests_until |= dict.fromkeys(up.futile, now + PATIENCE_S)
        self._gathering_since = {g: self._gathering_since.get(g, now) for g in up.gathering}
        for gang, since in self._gathering_since.items():
            if now >= since + PATIENCE_S:
                self._rests_until[gang] = now + PATIENCE_S
        # A stand-in cannot be edited, so it is made anew only for a node that it does not yet shun.
        self._shunned = {
            uid: hosts | self._shunned.get(uid, frozenset())
            for uid, hosts in findings.lookalikes.items()
        }
        waiting = (each for each in up.stand_ins if each.pod in self.queue.entry_of)
        stand_ins = list(map(self._for_new_nodes, waiting))
        return Outlook(stand_ins, findings.marks, cpu_s, findings.error)

    def _for_new_nodes(self, stand_in: StandIn) -> StandIn:
        """Confines the stand-in to the nodes that are on their way, and none that has started.

        Cluster Autoscaler pictures a new node as a copy of an old one, with all labels but the
        hostname. Karpenter copies none, and ignores a pod that names a host.
        """
        more = [Requirement(autoscaling.TEMPLATE, "In", stand_in.templates)]
        if self.settings.autoscaler is Autoscaler.KARPENTER:
            more.append(Requirement(autoscaling.STARTED, "DoesNotExist"))
        elif hosts := self._shunned[stand_in.uid]:
            more.append(Requirement(HOSTNAME, "NotIn", tuple(sorted(hosts))))
        return stand_in._replace(node_terms=tuple((*t, *more) for t in stand_in.node_terms))


def _lookalikes(
    cache: Cache, rehearsal: Rehearsal, stand_ins: Sequence[StandIn]
) -> dict[str, frozenset[str]]:
    """By UID, the hostnames of the nodes whose totals seem to have room for the stand-in."""
    if not stand_ins:
        return {}
    nodes, played = cache.future.nodes, rehearsal.ledger.nodes
    started = played.only(each.name for each in rehearsal.autoscaled())
    known: dict[Hashable, frozenset[str]] = {}
    for each in pacing.paced(stand_ins):
        if (key := (each.templates, each.resources)) not in known:
            rows = started & played.label(autoscaling.TEMPLATE).among(each.templates)
            for name, amount in each.resources:
                if name in names.RESOURCES:
                    rows &= nodes.free(name) >= amount
            infos = (nodes.node_infos[row] for row in np.flatnonzero(rows))
            known[key] = frozenset(i.node.labels.get(HOSTNAME, i.name) for i in infos if i.node)
    return {each.uid: known[each.templates, each.resources] for each in stand_ins}


@dataclasses.dataclass(eq=False)
class _Review(Task[_Findings | Exception]):
    """One review, which takes turns with the scheduling cycle if it is long."""

    scaler: Scaler
    waiting: Sequence[Waiting]
    new_nodes: Mapping[str, Marks]
    on_done: Callable[[Outlook | None], object]

    def work(self, cache: Cache) -> _Findings | Exception:
        try:
            return self.scaler._work(cache, self.waiting, self.new_nodes)
        except Exception as error:  # Pods must be placed whatever goes wrong here.
            return error

    def finish(self, result: Result[_Findings | Exception]) -> None:
        if isinstance(result.value, Exception):
            self.on_done(Outlook(None, {}, result.cpu_s, result.value))
        else:
            self.on_done(self.scaler._finish(result.value, result.cpu_s))

    def abandon(self) -> None:
        self.on_done(None)
