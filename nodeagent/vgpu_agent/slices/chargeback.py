"""Counts GPU-seconds: four quarter slices for an hour are one GPU-hour."""

import collections
from collections.abc import Iterable, Mapping

from vgpu_agent.slices.checkpoint import Checkpoint
from vgpu_api import slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.vgpunodes import GpuStatus

Account = tuple[str, str]
"""A queue and a model of GPU."""

_UNKNOWN = "_unknown"


class Chargeback:
    """The GPU-seconds that containers, namespaces and queues have held since the agent started."""

    def __init__(self) -> None:
        self.by_container: dict[tuple[str, str], float] = {}
        """By pod UID and container, for as long as the pod lives."""
        self.by_namespace: collections.defaultdict[str, float] = collections.defaultdict(float)
        self.by_queue: collections.defaultdict[Account, float] = collections.defaultdict(float)
        """Each GPU's cost is applied to these alone."""
        self._queue_rates: list[tuple[Account, float]] = []
        self._rates: dict[tuple[str, str], tuple[str, float]] = {}
        self._prices: dict[str, tuple[str, float]] = {}
        """By GPU, its model and its cost. They outlast a GPU that is gone."""
        self._counted_at = 0.0

    def accrue(self, now: float) -> None:
        for key, (namespace, rate) in self._rates.items():
            self.by_container[key] += rate * (now - self._counted_at)
            self.by_namespace[namespace] += rate * (now - self._counted_at)
        for account, rate in self._queue_rates:
            self.by_queue[account] += rate * (now - self._counted_at)
        self._counted_at = now

    def update(
        self,
        pods: Iterable[Pod],
        checkpoint: Checkpoint,
        sizes_mib: Mapping[str, int],
        gpus: Iterable[GpuStatus],
        now: float,
    ) -> None:
        self.accrue(now)
        self._prices |= {gpu.uuid: (gpu.model, gpu.cost) for gpu in gpus}
        self._rates, self._queue_rates = {}, []
        for pod in pods:
            names = checkpoint.current_phase(pod)
            grants = [grant for name in names if (grant := checkpoint.of(pod.metadata.uid, name))]
            for grant in grants:
                share = sum(
                    slices.share_of_gpu(held.memory_mib, sizes_mib.get(held.gpu), held.cores)
                    for held in grant.slices
                )
                self._rates[grant.uid, grant.container] = pod.metadata.namespace, share
            # As in a queue's use, containers that share a GPU are charged for their sums.
            for gpu, load in slices.loads(h for grant in grants for h in grant.slices).items():
                model, cost = self._prices.get(gpu, (_UNKNOWN, 1))
                share = slices.share_of_gpu(load.memory_mib, sizes_mib.get(gpu), load.cores)
                self._queue_rates.append(((_queue_of(pod), model), cost * share))
        kept = {
            key: total for key, total in self.by_container.items() if key[0] in checkpoint.by_pod
        }
        self.by_container = dict.fromkeys(self._rates, 0.0) | kept


def _queue_of(pod: Pod) -> str:
    try:
        return slices.assignment_of(pod).queue or _UNKNOWN
    except InvalidError:
        return _UNKNOWN
