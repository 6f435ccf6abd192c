"""What a pod would get on a new node of each template."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from vgpu_api import slices
from vgpu_api.autoscaling import NodeTemplate
from vgpu_api.k8s import requests
from vgpu_api.slices import Load
from vgpu_api.vgpunodes import Enforcement
from vgpu_operator.core.cache import charges
from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.nodes import Gpu, Inventory, Node
from vgpu_operator.core.model.pods import Shape
from vgpu_operator.core.placement.filters.protocol import Query
from vgpu_operator.core.placement.packing.policy import BEST_FIT
from vgpu_operator.core.placement.search import Search


class TemplateFit(NamedTuple):
    """One pod on an empty node of one template."""

    template: NodeTemplate
    gpus: Sequence[Gpu]
    loads: dict[str, Load]
    charge: int


class TemplateFits:
    """Judges only the GPUs. The autoscaler knows the CPU, RAM, labels and taints of its nodes."""

    def __init__(self, templates: Sequence[NodeTemplate]) -> None:
        self._templates = {each.name: each for each in templates}
        self._ledger = Ledger()
        self._remembered = functools.lru_cache(maxsize=4096)(self._search)
        for each in templates:
            self._ledger.set_node(each.name, Node(allocatable=requests.amounts({**each.capacity})))
            self._ledger.set_inventory(each.name, _inventory_of(each))

    def to(self, shape: Shape) -> list[TemplateFit]:
        return self._remembered(
            Shape(asks=shape.asks, phases=shape.phases, gpu_rules=shape.gpu_rules)
        )

    def _search(self, shape: Shape) -> list[TemplateFit]:
        fits = []
        for fit in sorted(Search(self._ledger, Query(shape), BEST_FIT).fits()):
            gpus = self._ledger.node_info(fit.node).gpus
            loads = dict(slices.peak_loads(fit.slices, shape.phases))
            fits.append(
                TemplateFit(self._templates[fit.node], gpus, loads, charges.of_loads(loads, gpus))
            )
        return fits


def _inventory_of(template: NodeTemplate) -> Inventory:
    gpus = tuple(
        Gpu(
            uuid=f"{template.name}/{index}",
            index=index,
            model=template.model,
            memory_mib=template.memory_mib,
            max_slice_mib=template.max_slice_mib,
            slots=template.slots,
            cost=max(1, round(template.cost * 1000)),
            pool=template.pool,
        )
        for index in range(template.gpus)
    )
    return Inventory(gpus=gpus, pool=template.pool, enforcement=Enforcement.DRIVER)
