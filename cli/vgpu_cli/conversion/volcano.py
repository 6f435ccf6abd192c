"""Volcano's Queue. `deserved` can be taken back, and `guarantee` is never lent."""

from typing import Annotated

import msgspec

from vgpu_api.k8s.objects import Model, Quantities
from vgpu_api.k8s.policies import ForeignObject
from vgpu_cli.conversion.reading import Conversion
from vgpu_operator.parsing.dialects.options import DialectOptions

_ROOT = "root"
# Volcano fills these in, and they are what a VGPUQueue does.
_DEFAULTS = {"reclaimable": True, "dequeueStrategy": "traverse", "priority": 0}


class _Guarantee(Model, frozen=True, forbid_unknown_fields=True):
    """The resources that are kept for a queue."""

    resource: Quantities = {}


class _Spec(Model, frozen=True):
    """The fields of a Queue's `spec` that are converted."""

    parent: str = ""
    weight: Annotated[int, msgspec.Meta(ge=0)] = 1
    capability: Quantities = {}
    deserved: Quantities = {}
    guarantee: _Guarantee = _Guarantee()


def convert(source: ForeignObject, options: DialectOptions) -> Conversion:
    spec = msgspec.convert(source.spec, _Spec)
    if source.metadata.name == _ROOT:
        return Conversion("", notes=["it is not converted: it stands for the whole cluster"])
    parent = "" if spec.parent == _ROOT else spec.parent
    queue = Conversion(source.metadata.name, parent, weight=spec.weight or 1)
    queue.limit = queue.gpus_in("spec.capability", spec.capability, options, is_limit=True)
    deserved = queue.gpus_in("spec.deserved", spec.deserved, options)
    reserved = queue.gpus_in("spec.guarantee.resource", spec.guarantee.resource, options)
    queue.guaranteed = max(deserved or 0, reserved or 0)
    if reserved:
        queue.notes.append("spec.guarantee is lent while it is idle, and taken back by eviction")
    if deserved is None and reserved is None:
        queue.notes.append(
            "spec.weight shares out idle GPUs, and takes none back as the proportion plugin does; "
            "set guaranteed for that"
        )
    usual = [key for key, value in _DEFAULTS.items() if source.spec.get(key) == value]
    queue.skip_others("spec", source.spec, [*_Spec.__struct_encode_fields__, *usual])
    queue.skip_keys(source.metadata.labels | source.metadata.annotations, "volcano.sh/")
    if source.status.get("state") in ("Closed", "Closing"):
        queue.skip("status.state", "set limit to 0 to close a VGPUQueue")
    return queue
