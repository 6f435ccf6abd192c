"""Other projects' packing policies, to compare ours with. They assume a trace's GPUs."""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vgpu_cli.replay.traces import MILLI
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Floats, Mask, Numbers, Scores
from vgpu_operator.core.model.pods import GpuRules, PendingPod, Shape
from vgpu_operator.core.placement.packing.forecast import weighted
from vgpu_operator.core.placement.packing.policy import Policy, Rating
from vgpu_operator.core.placement.packing.room import RoomPolicy

_POINTS = 100  # The baselines are kube-scheduler plugins, which score in whole points.


class _Baseline(Policy):
    """A policy that scores in whole points, and breaks ties by a fixed random order of nodes."""

    def __init__(self, nodes: int, seed: int) -> None:
        self._luck = np.random.default_rng(seed).random(nodes) / 2

    def sees_only_room(self, shape: Shape) -> bool:
        return False

    def _by_points(self, points: Scores, rows: Numbers, chosen: Numbers | None = None) -> Rating:
        return Rating(self._luck[rows] - np.floor(points * _POINTS), chosen)


class BestFit(_Baseline):
    """A policy that picks the node with the least CPU and GPU left, relative to the largest."""

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        most_cpu = nodes.memo("most cpu", lambda: max(n.allocatable["cpu"] for n in nodes.nodes()))
        cpu = (nodes.free("cpu")[rows] - _cpu_of(shape)) / (most_cpu or 1)
        gpu = (nodes.idle_gpus[rows] - math.prod(_gpus_of(shape)) / MILLI) / nodes.width
        return self._by_points(1 - (cpu + gpu) / 2, rows)


class KubeScheduler(_Baseline):
    """A model of kube-scheduler's default policy, which picks the least allocated node."""

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        wanted = dict(shape.footprint.resources)
        left = [
            (nodes.free(name)[rows] - wanted.get(name, 0)) / _all_of(nodes, name)[rows]
            for name in ("cpu", "memory")
        ]
        return self._by_points(np.mean(left, axis=0), rows)


class RoomForGpuPods(RoomPolicy):
    """Our policy in a cluster that leaves its pods without GPUs to kube-scheduler."""

    def __init__(self, nodes: int, seed: int) -> None:
        super().__init__()
        self._others = KubeScheduler(nodes, seed)

    def sees_only_room(self, shape: Shape) -> bool:
        return bool(shape.asks)

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        rate = super().rate if shape.asks else self._others.rate
        return rate(nodes, shape, rows, usable)


class Hami(KubeScheduler):
    """A model of HAMi's default policy, which picks the fullest node and its emptiest GPU."""

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        if not shape.asks:
            return super().rate(nodes, shape, rows, usable)
        real = nodes.total_mib[:, rows] > 1
        use = (nodes.tenants[:, rows] / 10 + 2 * (1 - nodes.free_mib[:, rows] / MILLI)) * real
        fullness = use.sum(axis=0) / real.sum(axis=0)
        return self._by_points(10 * fullness, rows, np.where(usable, use, np.inf).argmin(axis=0))


class _Kind(NamedTuple):
    """What FGD tells pods apart by."""

    cpu: int
    gpus: int
    milli: int
    rules: GpuRules


class Fgd(_Baseline):
    """Fragmentation gradient descent, the policy of Weng and others (USENIX ATC 2023).

    It is told the trace's mix of pods in advance.
    """

    def __init__(self, nodes: int, seed: int, pods: Sequence[PendingPod]) -> None:
        super().__init__(nodes, seed)
        counts = collections.Counter(
            _Kind(_cpu_of(p.shape), *_gpus_of(p.shape), p.shape.gpu_rules) for p in pods
        )
        typical, covered = {}, 0
        for kind, count in counts.most_common():
            if covered < 0.95 * len(pods):
                typical[kind] = count
                covered += count
        wanting = [kind for kind in typical if kind.gpus]
        self._rules = [kind.rules for kind in wanting]
        self._odds = np.array([typical[kind] / covered for kind in wanting], np.float32)
        self._cpu = np.array([kind.cpu for kind in wanting], np.float32)
        self._count = np.array([kind.gpus for kind in wanting], np.float32)
        milli = np.array([kind.milli for kind in wanting], np.float32)
        self._sizes, self._size_of = np.unique(milli, return_inverse=True)

    def rate(self, nodes: NodeTable, shape: Shape, rows: Numbers, usable: Mask) -> Rating:
        free, cpu = nodes.free_mib[:, rows], nodes.free("cpu")[rows]
        count, milli = _gpus_of(shape)
        before = self._fragments(nodes, rows, free, cpu)
        cpu = cpu - _cpu_of(shape)
        if count != 1 or milli == MILLI:
            taken = usable & (usable.cumsum(axis=0) <= count)
            left = np.subtract(free, milli * taken, dtype=np.float32)
            gain = before - self._fragments(nodes, rows, left, cpu)
            return self._by_points(_sigmoid(gain), rows)
        position, column = np.nonzero(usable)
        after = free[:, column]
        after[position, np.arange(len(column))] -= milli
        gains = np.full(free.shape, -1.0)
        gains[position, column] = _sigmoid(
            before[column] - self._fragments(nodes, rows[column], after, cpu[column])
        )
        return self._by_points(gains.max(axis=0), rows, np.floor(gains * _POINTS).argmax(axis=0))

    def _fragments(self, nodes: NodeTable, rows: Numbers, free: Floats, cpu: Numbers) -> Scores:
        """Returns, for each node, how much of its free GPU a typical pod could not use."""
        on_first_gpu = (nodes.allowed_by(rules)[0] for rules in self._rules)
        allowed = nodes.memo(
            "typical", lambda: np.array([*on_first_gpu], bool).reshape(-1, nodes.size).T
        )
        large_enough = free[:, :, None] >= self._sizes
        enough = large_enough.sum(axis=0, dtype=np.int8)[:, self._size_of] >= self._count
        within_reach = (free[:, :, None] * large_enough).sum(axis=0)[:, self._size_of]
        runs = enough & (cpu[:, None] >= self._cpu) & allowed[rows]
        fragments: Scores = free.sum(axis=0) - weighted(within_reach * runs, self._odds)
        return fragments


def _sigmoid(milli: Scores) -> Scores:
    return np.asarray(1 / (1 + np.exp(-milli.astype(np.float64) / MILLI)), np.float64)


def _cpu_of(shape: Shape) -> int:
    return dict(shape.footprint.resources).get("cpu", 0)


def _gpus_of(shape: Shape) -> tuple[int, int]:
    return (shape.asks[0].gpus, shape.asks[0].memory_mib) if shape.asks else (0, 0)


def _all_of(nodes: NodeTable, name: str) -> Numbers:
    return nodes.memo(
        ("all", name), lambda: np.array([n.allocatable[name] or 1 for n in nodes.nodes()])
    )
