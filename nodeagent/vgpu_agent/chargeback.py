"""Counts GPU-seconds: four quarter slices for an hour are one GPU-hour."""

import collections
from collections.abc import Iterable, Mapping

from vgpu_agent.kubelet.grants import Grant, Grants
from vgpu_agent.offer import OfferedGpu
from vgpu_api.pods import Pod


class Chargeback:
    def __init__(self) -> None:
        self.by_container: dict[tuple[str, str], float] = {}
        """By pod UID and container, for as long as the pod lives."""
        self.by_namespace: collections.defaultdict[str, float] = collections.defaultdict(float)
        self._rates: dict[tuple[str, str], tuple[str, float]] = {}
        self._counted_at = 0.0

    def accrue(self, now: float) -> None:
        for key, (namespace, rate) in self._rates.items():
            self.by_container[key] += rate * (now - self._counted_at)
            self.by_namespace[namespace] += rate * (now - self._counted_at)
        self._counted_at = now

    def update(
        self, pods: Iterable[Pod], grants: Grants, gpus: Mapping[str, OfferedGpu], now: float
    ) -> None:
        self.accrue(now)
        self._rates = {
            (grant.uid, grant.container): (pod.metadata.namespace, _share(grant, gpus))
            for pod in pods
            for name in _current_phase(pod, grants)
            if (grant := grants.of(pod.metadata.uid, name))
        }
        kept = {key: total for key, total in self.by_container.items() if key[0] in grants.by_pod}
        self.by_container = dict.fromkeys(self._rates, 0.0) | kept


def _current_phase(pod: Pod, grants: Grants) -> tuple[str, ...]:
    running = {status.name for status in pod.status.init_container_statuses if status.state.running}
    lasting, *initial = pod.spec.phases(grants.by_pod.get(pod.metadata.uid, {}))
    return next((phase for phase in initial if phase[-1] in running), lasting)


def _share(grant: Grant, gpus: Mapping[str, OfferedGpu]) -> float:
    """Of each GPU, the larger of the shares of memory and of compute."""
    total = 0.0
    for held in grant.slices:
        size_mib = gpus[held.gpu].ceiling_mib if held.gpu in gpus else 0
        total += min(1, max(held.memory_mib / size_mib if size_mib else 0, held.cores / 100))
    return total
