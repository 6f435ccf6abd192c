"""Makes a template from a live node, or from a model and a count."""

import re
from collections.abc import Iterable
from typing import Any

import msgspec

from vgpu_agent.simulator import models
from vgpu_api import autoscaling
from vgpu_api.autoscaling import NodeTemplate
from vgpu_api.errors import InvalidError
from vgpu_api.vgpunodes import DEFAULT_SLOTS, VGPUNode

_LABEL = re.compile(r"([a-z0-9.-]+/)?[A-Za-z0-9_.-]+=[A-Za-z0-9_.-]*")


def of_model(model: str, gpus: int, pool: str, name: str) -> NodeTemplate:
    try:
        known = models.named(model)
    except InvalidError as error:
        raise InvalidError(f"{error}; for another, name a live node instead") from None
    if not known.total_mib:
        raise InvalidError(f"the {known.name} has no memory of its own; name a live node instead")
    memory_mib = known.total_mib - known.reserved_mib
    return _checked(name, model=known.name, gpus=gpus, memoryMiB=memory_mib, pool=pool)


def of_node(node: VGPUNode, name: str) -> NodeTemplate:
    """Foreign memory counts as free, since a new node would have none."""
    gpus = node.status.gpus
    if not gpus:
        raise InvalidError(f"{node.key} lists no GPU yet; wait for its agent, or give --model")
    if any(gpu.mig for gpu in gpus):
        raise InvalidError(
            f"{node.key} has MIG instances, which no template has; name another node"
        )
    if len(kinds := sorted({gpu.model for gpu in gpus})) > 1:
        raise InvalidError(
            f"{node.key} has {' and '.join(kinds)}, and a template has one kind; name another node"
        )
    gpu = min(gpus, key=lambda each: each.memory_mib + each.foreign_mib)
    usable_mib = gpu.max_slice_mib or gpu.memory_mib
    size_mib, scaling = usable_mib + gpu.foreign_mib, gpu.memory_mib / (usable_mib or 1) or 1
    return _checked(
        name,
        model=gpu.model,
        gpus=len(gpus),
        memoryMiB=round(size_mib * scaling),
        maxSliceMiB=size_mib if gpu.max_slice_mib else 0,
        slots=gpu.slots or DEFAULT_SLOTS,
        cost=gpu.cost,
        pool=node.status.pool,
    )


def labels_in(given: Iterable[str]) -> dict[str, str]:
    labels = {}
    for each in given:
        if not _LABEL.fullmatch(each):
            raise InvalidError(f"--label {each} is no label; write it like vgpu.io/enabled=true")
        key, _, value = each.partition("=")
        labels[key] = value
    return labels


def _checked(name: str, **fields: Any) -> NodeTemplate:
    name = name or autoscaling.name_for(fields["model"], fields["gpus"], fields["pool"])
    try:
        return msgspec.convert({"name": name, **fields}, NodeTemplate)
    except msgspec.ValidationError as error:
        cure = "; give a --name that can be a label's value" if "$.name" in str(error) else ""
        raise InvalidError(f"cannot make a template: {error}{cure}") from None
