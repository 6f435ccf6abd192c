"""Chooses, on one node, the GPUs for each of a pod's containers."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from vgpu_api import slices
from vgpu_api.asks import Ask
from vgpu_api.slices import Load, Slices
from vgpu_operator.core.cache import charges, quotas
from vgpu_operator.core.model import gpu_fit, gpu_links
from vgpu_operator.core.model.headroom import Headroom
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.pods import ANY_GPU, TYPICAL_GPU_MIB, Shape
from vgpu_operator.core.model.policies import Cap
from vgpu_operator.core.placement import instances
from vgpu_operator.core.placement.filters import enforcement

# Fitting several containers is bin packing. After this many dead ends, over all nodes, each
# further node gets only the first, greedy try.
_MOST_DEAD_ENDS = 2000
# Even greedy tries add up for a pod of very many containers. It then gives up on further nodes.
_MOST_WORK = 200_000


class Assigner:
    """Chooses GPUs for one pod, on node after node, with one limit on its work for them all."""

    def __init__(
        self,
        shape: Shape,
        headroom: Headroom | None,
        quota_left: Mapping[Cap, int],
        accepts: Callable[[NodeInfo, Slices], bool] | None = None,
    ) -> None:
        """`accepts` has a say in each choice. It may go by the node, and by a GPU's PCIe root."""
        self.met_quota = False
        """Whether a ResourceQuota has ruled out any choice."""
        self._quota_left = quota_left
        self._accepts = accepts
        self._shape = shape
        self._headroom = headroom
        self._favourite: Gpu | None = None
        self._shunned: Collection[str] = ()
        self._lasting = frozenset(shape.phases[0] if shape.phases else ())
        self._asks = sorted(shape.asks, key=self._difficulty)
        self._dead_ends = self._work = 0
        self._hopeless: set[object] = set()

    def assignments(
        self, node_info: NodeInfo, *, favourite: int | None = None, shunned: Collection[str] = ()
    ) -> Iterator[Slices]:
        """Yields the best first. Those that differ only by interchangeable GPUs count as one.

        `favourite` is the position of the GPU to try first for the largest container. The
        `shunned` ones, by UUID, are tried last.
        """
        self._shunned = shunned
        self._favourite = None if favourite is None else node_info.gpus[favourite]
        rules = self._shape.gpu_rules
        usable = enforcement.usable_on(node_info, self._shape)
        gpus = [gpu for gpu in usable if rules is ANY_GPU or rules.allows(gpu)]
        if self._work > _MOST_WORK or (
            self._hopeless and _state_of(node_info, gpus) in self._hopeless
        ):
            return
        has_init = any(ask.container not in self._lasting for ask in self._asks)
        seen: list[Slices] = []
        for init_shares in (True, False) if has_init else (False,):
            for found in self._extend(node_info, gpus, {}, init_shares=init_shares):
                if found not in seen:
                    seen.append(found)
                    yield {ask.container: found[ask.container] for ask in self._shape.asks}
        if self._accepts:
            self._dead_ends = 0  # Its first choice is no better than any other.
        elif not seen:
            self._hopeless.add(_state_of(node_info, gpus))

    def _difficulty(self, ask: Ask) -> tuple[bool, int, int, int]:
        return (
            ask.container not in self._lasting,
            -ask.gpus,
            -ask.memory_on(TYPICAL_GPU_MIB),
            -ask.cores,
        )

    def _extend(
        self, node_info: NodeInfo, gpus: list[Gpu], chosen: Slices, *, init_shares: bool
    ) -> Iterator[Slices]:
        """`init_shares` keeps init containers on the GPUs of the lasting ones."""
        if len(chosen) == len(self._asks):
            yield chosen
            return
        ask = self._asks[len(chosen)]
        self._work += len(chosen) + len(gpus)
        ours = slices.peak_loads(chosen, self._shape.phases)
        needed = 0
        if init_shares and ask.container not in self._lasting:
            needed = min(ask.gpus, len(ours))
        for picked in self._choices(node_info, gpus, ask, chosen, ours):
            if sum(gpu.uuid in ours for gpu in picked) >= needed:
                held = tuple(
                    gpu_fit.slice_of(gpu, ask) for gpu in sorted(picked, key=lambda gpu: gpu.index)
                )
                more = {**chosen, ask.container: held}
                is_accepted = self._accepts is None or self._accepts(node_info, more)
                if is_accepted and self._is_affordable(node_info, more):
                    yield from self._extend(node_info, gpus, more, init_shares=init_shares)
            self._dead_ends += 1
            if self._dead_ends > _MOST_DEAD_ENDS:
                break

    def _choices(
        self, node_info: NodeInfo, gpus: list[Gpu], ask: Ask, chosen: Slices, ours: dict[str, Load]
    ) -> Iterator[list[Gpu]]:
        """Where nothing can outrank the favourite, it is tried before the others are ranked."""
        favourite, inventory = self._favourite, node_info.inventory
        is_plain = inventory and not (inventory.has_instances or self._shunned)
        if favourite and is_plain and len(self._asks) == ask.gpus == 1:
            is_cool = not node_info.is_hot(favourite)
            if is_cool and any(gpu is favourite for gpu in gpus):
                if gpu_fit.admits(favourite, node_info.load(favourite), ask):
                    yield [favourite]
                gpus = [gpu for gpu in gpus if gpu is not favourite]
        yield from self._sets(node_info, self._ranked(node_info, gpus, ask, chosen, ours), ask)

    def _is_affordable(self, node_info: NodeInfo, chosen: Slices) -> bool:
        if self._headroom is None and not self._quota_left:
            return True
        loads = slices.peak_loads(chosen, self._shape.phases)
        if self._quota_left and not quotas.fits(
            quotas.spend_of(loads, node_info.gpus), self._quota_left
        ):
            self.met_quota = True
            return False
        if self._headroom is None:
            return True
        return charges.of_loads(loads, node_info.gpus) <= self._headroom.on(node_info.pool)

    def _sets(self, node_info: NodeInfo, groups: list[list[Gpu]], ask: Ask) -> Iterable[list[Gpu]]:
        required = self._shape.needs_topology
        if ask.gpus == 1 or not (required or gpu_links.is_known(node_info.gpus)):
            return _distinct_sets(groups, ask.gpus)
        sets = gpu_links.best_sets([gpu for group in groups for gpu in group], ask.gpus, required)
        if self._shunned:
            sets = sorted(sets, key=lambda gpus: sum(gpu.uuid in self._shunned for gpu in gpus))
        return (
            sorted(sets, key=lambda gpus: any(map(node_info.is_hot, gpus)))
            if node_info.measured
            else sets
        )

    def _ranked(
        self, node_info: NodeInfo, gpus: list[Gpu], ask: Ask, chosen: Slices, ours: dict[str, Load]
    ) -> list[list[Gpu]]:
        """The GPUs with room, best first, in groups of those that are interchangeable."""
        phases = tuple(phase for phase in self._shape.phases if ask.container in phase)
        beside = slices.peak_loads(chosen, phases)
        reuses = ask.container not in self._lasting
        sign = -1 if self._shape.spreads_gpus else 1
        favourite = self._favourite if ask is self._shape.largest_ask else None
        groups: dict[tuple[bool, bool, bool, float, float, object], list[Gpu]] = {}
        for gpu in gpus:
            load = node_info.load(gpu)
            if gpu.uuid in beside:
                load = load.plus(beside[gpu.uuid])
            if gpu_fit.admits(gpu, load, ask):
                cost = sign * _left_over(gpu, load, ask) if gpu is not favourite else -math.inf
                kind: object = gpu.uuid if gpu.uuid in ours else _kind_of(gpu, load)
                if self._accepts:
                    kind = kind, gpu.pcie_root
                is_new, is_shunned = reuses and gpu.uuid not in ours, gpu.uuid in self._shunned
                rank = instances.rank(gpu, ask) if gpu.mig else instances.ORDINARY
                key = is_new, node_info.is_hot(gpu), is_shunned, rank, cost, kind
                groups.setdefault(key, []).append(gpu)
        return [groups[key] for key in sorted(groups, key=lambda key: key[:5])]


def _distinct_sets(groups: Sequence[list[Gpu]], count: int) -> Iterator[list[Gpu]]:
    """The ways to take `count` GPUs, taking as many as possible from the first groups first."""
    if count == 0:
        yield []
    elif count <= sum(map(len, groups)):
        for taken in range(min(count, len(groups[0])), -1, -1):
            for rest in _distinct_sets(groups[1:], count - taken):
                yield [*itertools.islice(groups[0], taken), *rest]


def _left_over(gpu: Gpu, load: Load, ask: Ask) -> float:
    memory = (gpu.free_mib(load) - ask.memory_on(gpu.size_mib)) / gpu.size_mib
    return memory + (100 - load.cores - ask.cores) / 100


def _kind_of(gpu: Gpu, load: Load) -> tuple[object, ...]:
    instance = gpu.mig and gpu.kind()
    return gpu.memory_mib, gpu.size_mib, gpu.free_mib(load), gpu.slots, gpu.cost, instance, *load


def _state_of(node_info: NodeInfo, gpus: list[Gpu]) -> object:
    kinds = ((_kind_of(gpu, node_info.load(gpu)), gpu.index, gpu.topology) for gpu in gpus)
    return node_info.pool, *kinds
