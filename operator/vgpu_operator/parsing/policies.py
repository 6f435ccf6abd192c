"""Queues and disruption budgets."""

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import duration, quantity
from vgpu_api.k8s.policies import DisruptionBudget, PoolSpec, VGPUQueue
from vgpu_operator.core.model.policies import Pdb
from vgpu_operator.core.model.queue_tree import Queue, Share


def queue(source: VGPUQueue) -> Queue:
    spec = source.spec
    try:
        return Queue(
            name=source.key,
            parent=spec.parent,
            guaranteed=quantity.parse(spec.guaranteed, scale=1000),
            limit=None if spec.limit is None else quantity.parse(spec.limit, scale=1000),
            pools={name: _share(share) for name, share in spec.pools.items()},
            weight=spec.weight,
            min_runtime_s=_seconds(spec.min_runtime, "minRuntime"),
            idle_after_s=_seconds(spec.idle_after, "idleAfter"),
            namespaces=frozenset(spec.namespaces),
            created=source.metadata.creation_timestamp or "",
        )
    except InvalidError as error:
        return Queue(name=source.key, problem=str(error))


def _share(spec: PoolSpec) -> Share:
    limit = None if spec.limit is None else quantity.parse(spec.limit, scale=1000)
    return Share(quantity.parse(spec.guaranteed, scale=1000), limit)


def _seconds(value: str | int | None, field: str) -> int | None:
    return None if value is None else duration.seconds(value, field)


def pdb(source: DisruptionBudget) -> Pdb | None:
    """A budget without a selector covers no pod."""
    if source.spec.selector is None:
        return None
    selector, allowed = source.spec.selector.requirements, source.status.disruptions_allowed
    return Pdb(source.key, source.metadata.namespace, selector, allowed)
