"""Keeps the node's VGPUActivity up to date, at a bounded rate."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping

import msgspec

from vgpu_agent.activity.history import History
from vgpu_agent.node import publisher
from vgpu_agent.node.view import NodeView
from vgpu_api.client import paths
from vgpu_api.client.failures import Failure, KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import timestamp
from vgpu_api.k8s.objects import Node
from vgpu_api.vgpuactivities import MOST_SLICES, REPORT_EVERY_S, PodActivity

log = logging.getLogger(__name__)

_MOST_POLLS_BETWEEN = 6
_NOTABLE_GROWTH = 1.25


class Pace:
    """Says which polls are worth a write: those with news, and one now and then."""

    def __init__(self, poll_s: float) -> None:
        self._every_s = min(REPORT_EVERY_S, _MOST_POLLS_BETWEEN * poll_s) - poll_s / 2
        self._written_at = -math.inf
        self._told: set[Hashable] = set()

    def is_due(self, facts: set[Hashable], now: float) -> bool:
        """New facts are due at once, and a pod's end only if it was the node's last."""
        if not facts:
            return bool(self._told)
        return not facts <= self._told or now - self._written_at >= self._every_s

    def written(self, facts: set[Hashable], now: float) -> None:
        self._told, self._written_at = facts, now


def facts_of(pods: Iterable[PodActivity], idle_after_s: Collection[int] = ()) -> Iterator[Hashable]:
    """Yields for each pod what cannot wait: its peaks, and the idleAfters it has passed."""
    for pod in pods:
        peaks = ((_step(each.peak_memory_mib), _step(each.peak_cores)) for each in pod.slices)
        passed = sum(period <= pod.surely_idle_s for period in idle_after_s)
        yield pod.uid, pod.idle_seconds is None, passed, *peaks


def _step(peak: int | None) -> int:
    return int(math.log(1 + (peak or 0), _NOTABLE_GROWTH))


def within_limit(pods: Iterable[PodActivity]) -> list[PodActivity]:
    pods = list(pods)
    totals = itertools.accumulate(len(pod.slices) for pod in pods)
    return [pod for pod, total in zip(pods, totals, strict=True) if total <= MOST_SLICES]


class Reporter:
    """Writes at most once for each poll. A write that fails is left to a later poll."""

    def __init__(
        self,
        kube: Kube,
        node: NodeView,
        history: History,
        *,
        sizes_mib: Callable[[], Mapping[str, int]],
        poll_s: float,
    ) -> None:
        self._kube = kube
        self._node = node
        self._history = history
        self._sizes_mib = sizes_mib
        self._pace = Pace(poll_s)
        self._problem = ""

    async def run(self) -> None:
        async for _ in self._history.changes.follow():
            pods, now = within_limit(self._history.pods.values()), self._history.measured_at
            vgpunode = self._node.vgpunode
            facts = set(facts_of(pods, vgpunode.status.idle_after_seconds if vgpunode else ()))
            if (node := self._node.node) and self._pace.is_due(facts, now):
                try:
                    await self._write(node, pods, age_s=time.monotonic() - now)
                    self._problem = ""
                except KubeError as error:
                    self._complain(error)
                    if error.retryable:
                        continue
                self._pace.written(facts, now)

    async def _write(self, node: Node, pods: list[PodActivity], *, age_s: float) -> None:
        status = {
            "measuredAt": timestamp.text(self._kube.clock.now() - age_s),
            "gpuMemoryMiB": dict(self._sizes_mib()),
            "pods": msgspec.to_builtins(pods),
        }
        gpus = self._node.vgpunode.status.gpus if self._node.vgpunode else ()
        if shares := {gpu.uuid: gpu.mig.share for gpu in gpus if gpu.mig}:
            status["migShares"] = shares
        body = publisher.owned_by(node, "VGPUActivity") | {"status": status}
        await self._kube.apply(f"{paths.VGPUACTIVITIES}/{node.key}", body, "vgpu-agent")

    def _complain(self, error: KubeError) -> None:
        cure = ". Run: kubectl apply -f crds/" if error.failure is Failure.NOT_FOUND else ""
        if (problem := f"cannot report what the pods use: {error}{cure}") != self._problem:
            log.warning("%s", problem)
        self._problem = problem
