"""A stand-in's requests. An autoscaler adds them up by node, and knows of no single GPU."""

import collections
from collections.abc import Mapping, Sequence

from vgpu_api import names
from vgpu_api.autoscaling import NodeTemplate
from vgpu_api.k8s import quantity
from vgpu_api.slices import IDLE, Load
from vgpu_operator.core import pacing
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.scaling.template_fits import TemplateFit

_MOST_OPEN_GPUS = 64


def percents_of(fits: Mapping[str, Sequence[TemplateFit]]) -> dict[str, int]:
    """By UID, the share of a GPU that each pod of one request takes, where that is least.

    Three slices of 60% need three GPUs, though they add up to less than two. So the gap that is
    left on a GPU counts as part of its slices, and a gang gets all of its nodes in one go.
    """
    by_template: dict[NodeTemplate, dict[str, TemplateFit]] = {}
    for uid, of_pod in fits.items():
        for fit in of_pod:
            by_template.setdefault(fit.template, {})[uid] = fit
    least: dict[str, int] = {}
    for template, pods in by_template.items():
        for uid, mib in _with_gaps(template, pods).items():
            percent = int(100 * mib / template.size_mib + 1e-6)
            least[uid] = min(percent, least.get(uid, percent))
    return least


def requests_of(shape: Shape, fits: Sequence[TemplateFit], percent: int) -> dict[str, int]:
    """Gives the memory in bytes and in percent, so that slices of either kind add up."""
    loads = fits[0].loads.values()
    memory_mib = min(sum(load.memory_mib for load in fit.loads.values()) for fit in fits)
    if not all(ask.memory_mib for ask in shape.asks):
        memory_mib = memory_mib * 98 // 100  # A real GPU may be a little smaller than its template.
    requests = dict(shape.footprint.resources) | {
        names.GPU: sum(load.slots for load in loads),
        names.CORES: sum(load.cores for load in loads),
        names.MEMORY_PERCENT: percent,
        names.MEMORY: memory_mib * quantity.MIB,
    }
    return {name: amount for name, amount in requests.items() if amount and name != "pods"}


def _with_gaps(template: NodeTemplate, pods: Mapping[str, TemplateFit]) -> dict[str, float]:
    """Packs the slices, largest first, and adds each GPU's gap to its slices, but the last's."""
    slices = [(load, uid) for uid, fit in pods.items() for load in fit.loads.values()]
    slices.sort(key=lambda each: -each[0].memory_mib)
    sums: list[Load] = []
    tenants: list[dict[str, int]] = []
    for load, uid in pacing.paced(slices):
        recent = range(max(0, len(sums) - _MOST_OPEN_GPUS), len(sums))
        fitting = (i for i in recent if uid not in tenants[i] and _bears(template, sums[i], load))
        if (at := next(fitting, len(sums))) == len(sums):
            sums.append(IDLE)
            tenants.append({})
        sums[at], tenants[at][uid] = sums[at].plus(load, 1), load.memory_mib
    taken: dict[str, float] = collections.defaultdict(float)
    for total, on_gpu in zip(sums, tenants, strict=True):
        is_open = len(pods) == 1 or on_gpu is tenants[-1]
        for uid, mib in on_gpu.items():
            taken[uid] += mib if is_open else mib * template.memory_mib / total.memory_mib
    return taken


def _bears(template: NodeTemplate, booked: Load, load: Load) -> bool:
    total = booked.plus(load, 1)
    return (
        total.memory_mib <= template.memory_mib
        and total.slots <= template.slots
        and max(booked.cores, load.cores) < 100
        and total.cores <= 100
    )
