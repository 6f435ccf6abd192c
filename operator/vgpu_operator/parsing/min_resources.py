"""A gang's `minResources`, in which GPUs may be written in any dialect."""

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Quantities
from vgpu_operator.core.model.pods import MinResources
from vgpu_operator.core.model.policies import Measure
from vgpu_operator.parsing.dialects import quota_keys
from vgpu_operator.parsing.dialects.options import DEFAULT, DialectOptions


def parse(given: Quantities, options: DialectOptions = DEFAULT) -> MinResources | None:
    if not given:
        return None
    gpus = quota_keys.totals(given, options)
    return MinResources(
        cpu=quantity.of_resource("cpu", given.get("cpu", given.get("requests.cpu", 0))),
        memory=quantity.parse(given.get("memory", given.get("requests.memory", 0))),
        gpus=gpus[Measure.GPUS],
        gpu_mib=gpus[Measure.MEMORY],
        gpu_percent=max(gpus[Measure.PERCENT], gpus[Measure.CORES]),
    )


def parse_json(key: str, text: str | None) -> MinResources | None:
    try:
        return parse(msgspec.json.decode(text, type=Quantities)) if text else None
    except (msgspec.DecodeError, InvalidError) as error:
        raise InvalidError(f'{key} is malformed ({error}); write it like {{"cpu": "4"}}') from None
