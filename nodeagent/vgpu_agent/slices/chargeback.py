"""Counts GPU-seconds: four quarter slices for an hour are one GPU-hour."""

import collections
from collections.abc import Iterable, Mapping

from vgpu_agent.slices.checkpoint import Checkpoint, Grant
from vgpu_api import slices
from vgpu_api.k8s.pods import Pod


class Chargeback:
    """The GPU-seconds that containers and namespaces have held since the agent started."""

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
        self,
        pods: Iterable[Pod],
        checkpoint: Checkpoint,
        sizes_mib: Mapping[str, int],
        now: float,
    ) -> None:
        self.accrue(now)
        self._rates = {
            (grant.uid, grant.container): (pod.metadata.namespace, _share(grant, sizes_mib))
            for pod in pods
            for name in checkpoint.current_phase(pod)
            if (grant := checkpoint.of(pod.metadata.uid, name))
        }
        kept = {
            key: total for key, total in self.by_container.items() if key[0] in checkpoint.by_pod
        }
        self.by_container = dict.fromkeys(self._rates, 0.0) | kept


def _share(grant: Grant, sizes_mib: Mapping[str, int]) -> float:
    return sum(
        slices.share_of_gpu(held.memory_mib, sizes_mib.get(held.gpu), held.cores)
        for held in grant.slices
    )
