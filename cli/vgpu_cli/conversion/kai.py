"""KAI's Queue. Amounts are GPUs, -1 is no bound, and a field that is left out is 0."""

from typing import Annotated, Any

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import duration, quantity
from vgpu_api.k8s.objects import Model
from vgpu_api.k8s.policies import ForeignObject
from vgpu_cli.conversion.reading import Conversion
from vgpu_operator.parsing import keys
from vgpu_operator.parsing.dialects.key_table import NODE_POOL
from vgpu_operator.parsing.dialects.options import DialectOptions

_UNBOUNDED = -1
_USUAL_PRIORITY = 100
_LEAST_WEIGHT = 0.001


class _Share(Model, frozen=True):
    """A queue's share of one resource."""

    quota: float = 0
    over_quota_weight: Annotated[float, msgspec.Meta(ge=0)] = 0
    limit: float = 0


class _Spec(Model, frozen=True):
    """The fields of a Queue's `spec` that are converted."""

    parent_queue: str = ""
    resources: dict[str, dict[str, Any]] = {}
    preempt_min_runtime: str | None = None
    reclaim_min_runtime: str | None = None


def convert(source: ForeignObject, options: DialectOptions) -> Conversion:
    spec = msgspec.convert(source.spec, _Spec)
    queue = Conversion(source.metadata.name, spec.parent_queue)
    given = spec.resources.get("gpu", {})
    share = msgspec.convert(given, _Share)
    queue.limit, quota = _thousandths("limit", share.limit), _thousandths("quota", share.quota)
    queue.guaranteed = (queue.limit or 0) if quota is None else quota
    queue.weight = share.over_quota_weight or _LEAST_WEIGHT
    if quota is None and queue.limit is None:
        queue.skip("spec.resources.gpu.quota", "a guarantee needs a number of GPUs, and -1 is none")
    if "limit" not in given:
        queue.notes.append("spec.resources.gpu.limit is unset, which KAI takes as 0: no GPUs")
    if not share.over_quota_weight:
        queue.notes.append(
            f"spec.resources.gpu.overQuotaWeight is 0 or unset, and became {_LEAST_WEIGHT}: the "
            "queue borrows only after its siblings"
        )
    _convert_min_runtime(spec, queue)
    queue.skip_others("spec.resources.gpu", given, _Share.__struct_encode_fields__)
    for name, other in spec.resources.items():
        if name != "gpu" and (other.get("limit") != _UNBOUNDED or other.get("quota")):
            queue.skip(f"spec.resources.{name}", "a queue counts only GPUs; use a ResourceQuota")
    usual = ["priority"] if source.spec.get("priority") == _USUAL_PRIORITY else []
    queue.skip_others("spec", source.spec, [*_Spec.__struct_encode_fields__, *usual])
    if pool := keys.node_pool(source.metadata):
        queue.pool = pool
        queue.notes.append(
            f"its guarantee is in pool {pool}: set that pool in a VGPUProfile for the nodes, and "
            "mind that pods without the label may borrow other GPUs"
        )
    given_keys = source.metadata.labels | source.metadata.annotations
    queue.skip_keys((k for k in given_keys if k not in NODE_POOL), "kai.scheduler/", "runai/")
    return queue


def _convert_min_runtime(spec: _Spec, queue: Conversion) -> None:
    fields = {
        "spec.preemptMinRuntime": spec.preempt_min_runtime,
        "spec.reclaimMinRuntime": spec.reclaim_min_runtime,
    }
    given = {field: duration.seconds(value, field) for field, value in fields.items() if value}
    if given:
        longer = max(given, key=given.__getitem__)
        queue.min_runtime_s = given[longer]
        if len({given.get(field) for field in fields}) > 1:
            queue.notes.append(
                f"{longer} became minRuntime, which holds against both preemption and reclaim"
            )


def _thousandths(field: str, amount: float) -> int | None:
    if amount < 0 and amount != _UNBOUNDED:
        raise InvalidError(f"spec.resources.gpu.{field} is {amount:g}; write -1, or 0 or more")
    return None if amount == _UNBOUNDED else quantity.parse(amount, scale=1000)
