"""Rules out the nodes where a pod would take its namespace past a ResourceQuota."""

import operator
from collections.abc import Iterator, Sequence

import numpy as np

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.model.columns import Scores
from vgpu_operator.core.model.pods import PendingPod, Shape
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.core.model.reasons import ClusterEvent, Code, Diagnosis, Reason
from vgpu_operator.core.placement.filters import gpus
from vgpu_operator.core.placement.filters.protocol import Query, Verdict

OVER_QUOTA = Reason(
    "where it would exceed its ResourceQuota", ClusterEvent.NAMESPACE | ClusterEvent.ROOM
)

_OF_AN_INSTANCE = {
    Measure.PERCENT: operator.attrgetter("memory_percent"),
    Measure.CORES: operator.attrgetter("cores"),
}


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    """This is only a first sieve. The assignment counts exactly."""
    if (shape := query.shape).asks:
        for cap, left in ledger.quotas.left_for(shape.footprint).items():
            yield Verdict(OVER_QUOTA, _least(ledger.nodes, shape, cap.measure)[0] <= left)


def excess(ledger: Ledger, pods: Sequence[PendingPod]) -> Diagnosis | None:
    """Says so where a quota stops these pods together, whichever GPUs they get."""
    wanted: dict[Cap, int] = {}
    for shape in (pod.shape for pod in pods if pod.shape.asks):
        for cap, left in ledger.quotas.left_for(shape.footprint).items():
            wanted[cap] = wanted.get(cap, 0) + _least(ledger.nodes, shape, cap.measure)[1]
            if wanted[cap] > left:
                return diagnose(ledger, pods[0].namespace, cap, wanted[cap])
    return None


def diagnose(ledger: Ledger, namespace: str, cap: Cap, wanted: int) -> Diagnosis:
    used, unit = ledger.quotas.used(namespace, cap), cap.measure.unit
    message = (
        f"Over quota: {cap.key} of ResourceQuota {cap.quota} allows {cap.hard}{unit}, "
        f"with {used} in use, and this would add {wanted} or more."
    )
    causes = frozenset([Reason(f"over {cap.key} of {cap.quota}", ClusterEvent.NAMESPACE)])
    return Diagnosis(Code.OVER_QUOTA, message, causes)


def _least(nodes: NodeTable, shape: Shape, measure: Measure) -> tuple[Scores, int]:
    """The least that the pod could spend on each node, and the least on any."""

    def of_container(name: str) -> Scores:
        ask = next(ask for ask in shape.asks if ask.container == name)
        mib = np.broadcast_to(gpus.memory_of(nodes, ask), nodes.total_mib.shape).astype(np.float64)
        each = {
            Measure.GPUS: np.ones_like(mib),
            Measure.MEMORY: mib,
            Measure.PERCENT: 100 * mib / nodes.total_mib,
            Measure.CORES: np.full_like(mib, ask.cores),
        }[measure]
        if nodes.any_instances and (of_instance := _OF_AN_INSTANCE.get(measure)):
            own = nodes.by_kind(lambda gpu: of_instance(gpu.mig) if gpu.mig else 0)
            each = np.where(nodes.instances(), own, each)
        holding = nodes.allowed_by(shape.gpu_rules) & (nodes.total_mib >= np.maximum(mib, 2))
        least: Scores = ask.gpus * np.where(holding, each, np.inf).min(axis=0)
        return least

    def compute() -> tuple[Scores, int]:
        phases = [
            np.sum([of_container(name) for name in phase], axis=0)
            for phase in shape.phases
            if phase
        ]
        least = np.ceil(np.max(phases, axis=0) - 1e-6)
        anywhere = least.min(initial=np.inf)
        return least, int(anywhere) if np.isfinite(anywhere) else 0

    # A node that is not ready has no sizes, and readiness changes only with a Node or its GPUs.
    return nodes.memo(("least", shape.asks, shape.phases, shape.gpu_rules, measure), compute)
