"""A running pod's wish for another size, and the LimitRanges that bound it."""

from collections.abc import Iterator

from vgpu_api import asks, names, resizes
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.policies import LimitRange
from vgpu_api.resizes import Record
from vgpu_api.slices import Slices
from vgpu_operator.core.model.policies import Measure
from vgpu_operator.core.model.resizes import Limit, Wish
from vgpu_operator.parsing.dialects import quota_keys
from vgpu_operator.parsing.dialects.options import DialectOptions


def wish(pod: Pod, held: Slices, record: Record) -> Wish:
    version, phases = pod.metadata.resource_version, pod.spec.phases(held)
    try:
        sizes = resizes.wanted_by(pod)
        if missing := sizes.keys() - held.keys():
            raise InvalidError(f"{names.SLICES} lacks container {min(missing)}; recreate the pod")
        by_percent = frozenset(ask.container for ask in asks.of_pod(pod.spec) if ask.memory_percent)
    except InvalidError as error:
        return Wish(version=version, problem=str(error), record=record, phases=phases)
    return Wish(version=version, sizes=sizes, record=record, phases=phases, by_percent=by_percent)


def limits_of(source: LimitRange, options: DialectOptions) -> Iterator[Limit]:
    """A key of memory counts in whichever dialect it is, as in a ResourceQuota."""
    for item in source.spec.limits:
        for is_max, amounts in (True, item.max), (False, item.min):
            for key, given in amounts.items():
                for measure, amount in quota_keys.totals({key: given}, options).items():
                    if measure in (Measure.MEMORY, Measure.PERCENT):
                        name, is_for_pod = source.metadata.name, item.type == "Pod"
                        yield Limit(name, key, measure, amount, is_max, is_for_pod)
