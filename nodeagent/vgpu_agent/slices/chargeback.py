"""Counts GPU-seconds: four quarter slices for an hour are one GPU-hour."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from vgpu_agent.slices.checkpoint import Checkpoint, Grant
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
        """Only these are multiplied by each GPU's cost."""
        self._queue_rates: list[tuple[Account, float]] = []
        self._rates: dict[tuple[str, str], tuple[str, float]] = {}
        self._prices: dict[str, tuple[str, float]] = {}
        """By GPU, its model and its cost. They outlast a GPU that is gone."""
        self._mig_shares: dict[str, float] = {}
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
        pods: Sequence[Pod],
        checkpoint: Checkpoint,
        sizes_mib: Mapping[str, int],
        gpus: Sequence[GpuStatus],
        now: float,
    ) -> None:
        self.accrue(now)
        self._prices |= {gpu.uuid: (gpu.model, gpu.cost) for gpu in gpus}
        self._mig_shares |= {gpu.uuid: gpu.mig.share for gpu in gpus if gpu.mig}
        self._rates, self._queue_rates = {}, []
        users = checkpoint.users(pods)
        for namespace, queue, grants in _holders(pods, checkpoint):
            for grant in grants:
                share = sum(
                    slices.share_of_gpu(held.memory_mib, sizes_mib.get(held.gpu), held.cores)
                    * self._mig_shares.get(held.gpu, 1)
                    for held in grant.slices
                )
                # The containers of a claim pay equal parts. Without any, its namespace still pays.
                payers = [(pod.metadata.uid, name) for pod, name in users.get(grant.key, ())]
                for payer in payers or [grant.key]:
                    _, rate = self._rates.get(payer, (namespace, 0))
                    self._rates[payer] = namespace, rate + share / max(1, len(payers))
            # As in a queue's use, containers that share a GPU are charged for their sums.
            for gpu, load in slices.loads(h for grant in grants for h in grant.slices).items():
                model, cost = self._prices.get(gpu, (_UNKNOWN, 1))
                share = slices.share_of_gpu(load.memory_mib, sizes_mib.get(gpu), load.cores)
                self._queue_rates.append(((queue, model), cost * share))
        live = {pod.metadata.uid for pod in pods}
        kept = {key: total for key, total in self.by_container.items() if key[0] in live}
        self.by_container = dict.fromkeys(self._rates, 0.0) | kept


def _holders(pods: Sequence[Pod], checkpoint: Checkpoint) -> Iterator[tuple[str, str, list[Grant]]]:
    """The namespace, the queue and the grants in force of each pod, and of each claim in use."""
    for pod in pods:
        names = checkpoint.current_phase(pod)
        if grants := [grant for name in names if (grant := checkpoint.of(pod.metadata.uid, name))]:
            yield pod.metadata.namespace, _queue_of(pod), grants
    for key, requests in checkpoint.claims_in_use(pods).items():
        grants = list(requests.values())
        yield key.partition("/")[0], grants[0].queue or _UNKNOWN, grants


def _queue_of(pod: Pod) -> str:
    try:
        return slices.assignment_of(pod).queue or _UNKNOWN
    except InvalidError:
        return _UNKNOWN
