"""Counts GPU-seconds: four quarter slices for an hour are one GPU-hour."""

import collections
import math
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
            for name in _current_phase(pod, checkpoint)
            if (grant := checkpoint.of(pod.metadata.uid, name))
        }
        kept = {
            key: total for key, total in self.by_container.items() if key[0] in checkpoint.by_pod
        }
        self.by_container = dict.fromkeys(self._rates, 0.0) | kept


def _current_phase(pod: Pod, checkpoint: Checkpoint) -> tuple[str, ...]:
    running = {status.name for status in pod.status.init_container_statuses if status.state.running}
    lasting, *initial = pod.spec.phases(checkpoint.by_pod.get(pod.metadata.uid, {}))
    return next((phase for phase in initial if phase[-1] in running), lasting)


def _share(grant: Grant, sizes_mib: Mapping[str, int]) -> float:
    """A GPU of unknown size is charged for its compute alone."""
    total = 0.0
    for held in grant.slices:
        size_mib = sizes_mib.get(held.gpu) or math.inf
        total += min(1, slices.dominant_share(held.memory_mib, size_mib, held.cores))
    return total
