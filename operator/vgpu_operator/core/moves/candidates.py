"""The pods that could be moved for one request, and what keeps some of them where they are."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

from vgpu_api import slices
from vgpu_api.asks import Ask
from vgpu_api.slices import IDLE
from vgpu_operator.core import pacing
from vgpu_operator.core.cache.cache import Cache
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.cache.queue_usage import QueueUsage
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.columns import Mask, Scores
from vgpu_operator.core.model.moves import REST_S
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.pods import GpuRules, PendingPod, Shape
from vgpu_operator.core.model.requests import Request
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.placement.filters.protocol import Query
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.placement.placer import Placer
from vgpu_operator.core.placement.search import Search
from vgpu_operator.core.preemption import min_runtime
from vgpu_operator.core.preemption.candidate_nodes import lacking_on_gpus, within_reach
from vgpu_operator.core.preemption.units import Unit

_MOST_NODES = 16
_EFFORT_OF_A_MOVE = 10**5


class Obstacle(NamedTuple):
    """Why a move cannot be made yet, and when time alone will change that, if it will."""

    text: str  # Completes "Moving pods would help, but …".
    until: int = 0


class Candidates:
    """Finds the movable pods that are in a request's way, and for which some room is free."""

    def __init__(self, cache: Cache, request: Request, among: Collection[str]) -> None:
        self._cache = cache
        self._request = request
        self._among = among
        self._rooms = _Rooms(cache)

    def units(self, may_go: Callable[[Unit], bool]) -> list[Unit]:
        """The pods that may go. For a lone pod, only those on the few most promising nodes."""
        future, pods = self._cache.future, self._request.pods
        names = {self._cache.movable[uid].node for uid in self._among}
        if len(pods) > 1:
            nodes = map(future.node_info, sorted(names))
            return [unit for node in nodes for unit in self._units_on(node, may_go)]
        closest = self._closest_first(pods[0], future.nodes.only(names))
        found = ((node, self._units_on(node, may_go)) for node in closest)
        helpful = (units for node, units in found if _free_gpus(node, units, pods[0].shape))
        return list(itertools.chain.from_iterable(itertools.islice(helpful, _MOST_NODES)))

    def _closest_first(self, pod: PendingPod, rows: Mask) -> Iterator[NodeInfo]:
        ledger, ask = self._cache.future, pod.shape.largest_ask
        search = Placer(ledger, self._request).search(pod)
        rows = rows & within_reach(search)
        effort = np.sort(_effort(ledger.nodes, pod.shape), axis=0)[: ask.gpus].sum(axis=0)
        order, rows = effort.argsort(kind="stable"), rows & np.isfinite(effort)
        return (ledger.nodes.node_infos[row] for row in order[rows[order]].tolist())

    def _units_on(self, node: NodeInfo, may_go: Callable[[Unit], bool]) -> list[Unit]:
        pacing.checkpoint()
        members = self._cache.queue_usage.members
        pods = (members[uid] for uid in node.allocations if uid in self._among)
        return list(filter(may_go, map(_unit_of, filter(self._can_move, pods))))

    def _can_move(self, pod: Allocation) -> bool:
        usage, gang = self._cache.queue_usage, pod.membership.gang
        if not (pod.successor and self._rooms.may_take(pod.successor, pod.node)):
            return False
        if pod.uid in self._cache.moves.open or usage.is_reserved([pod]):
            return False
        return not gang or (gang != self._request.requester.gang and keep_gangs_whole(usage, [pod]))


def _effort(nodes: NodeTable, shape: Shape) -> Scores:
    """Ranks each GPU by the moves that it seems to need, and then by the room that it lacks."""
    lacking, booked_mib = lacking_on_gpus(nodes, shape), nodes.total_mib - nodes.unbooked_mib
    used = slices.dominant_share(
        booked_mib, nodes.total_mib, 100 - nodes.free_cores, 1000, np.maximum
    )
    moves = np.ceil(nodes.tenants * lacking / used.clip(1) - 1e-3).clip(1)
    is_stuck = (nodes.tenants <= 1) & (booked_mib > nodes.free_mib.max())  # No gap is as large.
    return np.where(
        lacking == 0, 0, np.where(is_stuck, np.inf, moves * _EFFORT_OF_A_MOVE + lacking)
    )


def _unit_of(pod: Allocation) -> Unit:
    """Gives each move the same cost, and puts small pods first, which fit most easily."""
    unit = Unit((pod,), pod.membership.priority)
    unit.lost, unit.order = 1, (True, pod.charge, pod.uid, 1)
    return unit


def _free_gpus(node: NodeInfo, units: Collection[Unit], shape: Shape) -> bool:
    """Whether the pod's largest container would have enough GPUs once these had gone."""
    if not units:
        return False
    ask, loads = shape.largest_ask, dict(node.loads)
    for unit in units:
        for uuid, load in unit.members[0].loads.items():
            loads[uuid] = loads[uuid].plus(load, -1)
    return sum(gpu_fit.admits(g, loads.get(g.uuid, IDLE), ask) for g in node.gpus) >= ask.gpus


def keep_gangs_whole(usage: QueueUsage, pods: Collection[Allocation]) -> bool:
    """Whether each gang keeps its minimum without these pods, or is a gang of one."""
    uids = {pod.uid for pod in pods}
    for gang in {pod.membership.gang for pod in pods} - {""}:
        members = usage.gang(gang)
        minimum = usage.minimum_of(members)
        staying = [each for each in members if each.is_bound and each.uid not in uids]
        if not minimum.size or (minimum.missing(staying) and max(minimum.size, len(members)) > 1):
            return False
    return True


def too_early(usage: QueueUsage, unit: Unit, now: float) -> Obstacle | None:
    [pod] = unit.members
    if now < (end := min_runtime.protected_until(usage.tree, unit, asked=now)):
        return Obstacle("one is within its queue's minRuntime", end)
    if pod.replaces and now < pod.started + REST_S:
        return Obstacle("one was moved only lately", pod.started + REST_S)
    return None


class _Rooms:
    """A quick look at where each shape has room. It can be wrong only by saying yes."""

    def __init__(self, cache: Cache) -> None:
        self._ledger = cache.future
        self._known: dict[Shape, tuple[bool, Mask | None]] = {}
        self._by_asks: dict[tuple[tuple[Ask, ...], GpuRules], Mask | None] = {}
        self._fits = functools.cache(self._fits_somewhere)

    def may_take(self, shape: Shape, node: str) -> bool:
        """Whether a successor may fit somewhere. On its own node, only the GPUs are checked."""
        if (known := self._known.get(shape)) is None:
            with_gpus = self._with_gpus(shape)
            fits = with_gpus is not None and self._fits(shape.alone)
            known = self._known[shape] = fits, with_gpus
        fits, with_gpus = known
        if fits or with_gpus is None:
            return fits
        row = self._ledger.nodes.row_of.get(node)
        return row is not None and bool(with_gpus[row])

    def _with_gpus(self, shape: Shape) -> Mask | None:
        if (key := (shape.asks, shape.gpu_rules)) not in self._by_asks:
            nodes = self._ledger.nodes
            mask = nodes.everywhere()
            for ask in shape.asks:
                mask &= gpus.enough(gpus.admitting(nodes, shape, ask), ask.gpus)
            self._by_asks[key] = mask if mask.any() else None
        return self._by_asks[key]

    def _fits_somewhere(self, shape: Shape) -> bool:
        return bool(Search(self._ledger, Query(shape), BEST_FIT).passing().any())
