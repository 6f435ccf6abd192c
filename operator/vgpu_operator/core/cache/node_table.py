"""The nodes as arrays: an index over the ledger, never the truth."""

import copy
import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

import numpy as np

from vgpu_api import names
from vgpu_api.k8s.objects import Taint
from vgpu_api.k8s.selectors import NodeSelector, NodeTerm, Requirements
from vgpu_api.slices import Load
from vgpu_operator.core.model import columns, gpu_fit
from vgpu_operator.core.model.columns import Column, Floats, LabelColumn, Mask, Numbers
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Gpu, Node
from vgpu_operator.core.model.pods import GpuRules

T = TypeVar("T")
V = TypeVar("V", bound=Hashable)

_MOST_MEMOS = 4096
_MOST_ARRAYS = 64
_UNUSABLE = -(2**40)  # No amount of freed memory makes up for it.

Cell = tuple[int, int, int, int, int]
"""One GPU's total, free and unbooked MiB, its free compute, and its tenants."""

_NO_GPU: Cell = 1, 0, _UNUSABLE, 0, 0


def _cell(gpu: Gpu, load: Load) -> Cell:
    free, cores, tenants = gpu_fit.room_on(gpu, load)
    unbooked = gpu.memory_mib - load.memory_mib if gpu.in_service else _UNUSABLE
    return gpu.size_mib or 1, free, unbooked, cores, tenants


class NodeTable:
    """Arrays with one row for each Node, by name. GPU arrays are indexed [position, row]."""

    def __init__(self, node_infos: Iterable[NodeInfo]) -> None:
        self.node_infos = sorted((each for each in node_infos if each.node), key=lambda n: n.name)
        self.row_of = {each.name: row for row, each in enumerate(self.node_infos)}
        self.size = len(self.node_infos)
        self.width = max((len(each.gpus) for each in self.node_infos), default=0) or 1
        self.ready: Mask = np.zeros(self.size, np.bool_)
        self.state: Numbers = np.zeros(self.size, np.int64)
        """Equal for nodes with the same models, the same room and the same hot GPUs."""
        self.idle_gpus = np.zeros(self.size, np.float32)
        self.hot: Mask = np.zeros((self.width, self.size), np.bool_)
        self.any_hot = False
        self.any_instances = False
        """Whether any node has had a MIG instance. Until then, nothing looks for them."""
        self._gpus = np.zeros((5, self.width, self.size), np.float32)  # Exact up to 2**24.
        self.total_mib, self.free_mib, self.unbooked_mib, self.free_cores, self.tenants = self._gpus
        self._cells: list[list[Cell]] = [[]] * self.size
        self._free: dict[str, Numbers] = {}
        self._memos: dict[Hashable, Any] = {}
        for row, node_info in enumerate(self.node_infos):
            self._write(row, node_info)

    def copy(self) -> "NodeTable":
        """The two share their memos until a node changes in either."""
        twin = copy.copy(self)
        twin.node_infos, twin._gpus = list(self.node_infos), self._gpus.copy()
        twin.total_mib, twin.free_mib, twin.unbooked_mib, twin.free_cores, twin.tenants = twin._gpus
        twin.ready, twin.state, twin._cells = self.ready.copy(), self.state.copy(), self._cells[:]
        twin.idle_gpus, twin.hot = self.idle_gpus.copy(), self.hot.copy()
        twin._free = {resource: column.copy() for resource, column in self._free.items()}
        return twin

    def has_place_for(self, node_info: NodeInfo) -> bool:
        """It says no where the change needs a new table."""
        same_rows = (node_info.name in self.row_of) == bool(node_info.node)
        return same_rows and len(node_info.gpus) <= self.width

    def restate(self, node_info: NodeInfo) -> None:
        """Takes a change that leaves all the numbers as they are."""
        if (row := self.row_of.get(node_info.name)) is not None:
            self.node_infos[row] = node_info

    def update(self, node_info: NodeInfo) -> None:
        if (row := self.row_of.get(node_info.name)) is not None:
            before, self.node_infos[row] = self.node_infos[row], node_info
            if before.node is node_info.node and before.inventory is node_info.inventory:
                self._write_loads(row, node_info, before)
            else:
                self._memos = {}
                self._write(row, node_info)

    def _write(self, row: int, node_info: NodeInfo) -> None:
        self.ready[row] = ready = not node_info.unready
        if node_info.inventory and node_info.inventory.has_instances:
            self.any_instances = True
        cells = [_cell(gpu, node_info.load(gpu)) for gpu in node_info.gpus] if ready else []
        self._cells[row] = cells = cells + [_NO_GPU] * (self.width - len(cells))
        self._gpus[:, :, row].T[:] = cells
        self._write_sums(row, node_info)

    def _write_loads(self, row: int, node_info: NodeInfo, before: NodeInfo) -> None:
        """A bind changes one GPU or a few, so the others are left as they are."""
        self._cells[row] = cells = list(self._cells[row])
        loads, earlier = node_info.loads, before.loads
        for position, gpu in enumerate(node_info.gpus if self.ready[row] else ()):
            if loads.get(gpu.uuid) is not earlier.get(gpu.uuid):
                self._gpus[:, position, row] = cells[position] = _cell(gpu, node_info.load(gpu))
        self._write_sums(row, node_info)

    def _write_sums(self, row: int, node_info: NodeInfo) -> None:
        cells = self._cells[row]
        self.idle_gpus[row] = sum([cell[1] / cell[0] for cell in cells])
        models = [gpu.model for gpu in node_info.gpus]
        measured = node_info.gpus if node_info.measured else ()
        hot = [at for at, gpu in enumerate(measured) if node_info.is_hot(gpu)]
        self.state[row] = hash(
            (*cells, *models, node_info.free("cpu"), node_info.free("memory"), *hot)
        )
        if hot or self.any_hot:
            self.hot[:, row] = False
            self.hot[hot, row] = True
            self.any_hot = bool(self.hot.any())
        for resource, column in self._free.items():
            column[row] = node_info.free(resource)

    def free(self, resource: str) -> Numbers:
        if resource not in self._free:
            offered = self.memo("resources", lambda: self._keys_in(lambda node: node.allocatable))
            # Each kept column slows every bind, and a pod can name any resource.
            if resource not in offered and resource != names.MEMORY_PERCENT:
                return np.zeros(self.size, np.int64)
            self._free[resource] = np.fromiter(
                (each.free(resource) for each in self.node_infos), np.int64
            )
        return self._free[resource]

    def amounts_of(self, rows: Numbers) -> tuple[Floats, Floats, Floats]:
        """Returns total memory, free memory and free compute. `take` is quicker than an index."""
        total, free, _, cores, _ = self._gpus.take(rows, axis=2)
        return total, free, cores

    def memo(self, key: Hashable, compute: Callable[[], T]) -> T:
        """Keeps an answer that depends on Nodes and VGPUNodes, but not on allocations."""
        if key not in self._memos:
            if len(self._memos) >= _MOST_MEMOS:
                self._memos = {}
            self._memos[key] = compute()
        value: T = self._memos[key]
        return value

    def everywhere(self) -> Mask:
        return np.ones(self.size, np.bool_)

    def only(self, nodes: Iterable[str]) -> Mask:
        mask = ~self.everywhere()
        mask[[self.row_of[name] for name in nodes if name in self.row_of]] = True
        return mask

    def nodes(self) -> list[Node]:
        return [node_info.node for node_info in self.node_infos if node_info.node]

    def label(self, key: str) -> LabelColumn:
        if key not in self.memo("labels", lambda: self._keys_in(lambda node: node.labels)):
            key = ""  # One column serves for all the keys that no node has.
        return self.memo(("label", key), lambda: Column(n.labels.get(key) for n in self.nodes()))

    def has_label(self, key: str) -> Mask:
        return self.memo(("has", key), lambda: ~self.label(key).among([None]))

    def pools(self) -> Column[str]:
        return self.memo("pools", lambda: Column(each.pool for each in self.node_infos))

    def in_pool(self, pool: str) -> Mask:
        return self.memo(("pool", pool), lambda: self.pools().among([pool]))

    def taints(self) -> Column[tuple[Taint, ...]]:
        return self.memo("taints", lambda: Column(node.taints for node in self.nodes()))

    def of_gpus(self, number: Callable[[Gpu], int]) -> Numbers:
        numbers = np.zeros((self.width, self.size), np.int64)
        for row, node_info in enumerate(self.node_infos):
            numbers[: len(node_info.gpus), row] = [number(gpu) for gpu in node_info.gpus]
        return numbers

    def places(self) -> dict[tuple[str, str], int]:
        """By node and UUID, each GPU's index in a flattened GPU array."""
        places = (
            ((node.name, gpu.uuid), position * self.size + row)
            for row, node in enumerate(self.node_infos)
            for position, gpu in enumerate(node.gpus)
        )
        return self.memo("places", lambda: dict(places))

    def gpus_where(self, test: Callable[[Gpu], bool]) -> Mask:
        return self.of_gpus(test).astype(np.bool_)

    def gpu_column(self, name: str, fact: Callable[[Gpu], V]) -> Column[V | None]:
        """A flattened GPU array, with None where there is no GPU."""
        facts = (
            fact(node_info.gpus[position]) if position < len(node_info.gpus) else None
            for position in range(self.width)
            for node_info in self.node_infos
        )
        return self.memo(("gpus", name), lambda: Column(facts))

    def instances(self) -> Mask:
        def compute() -> Mask:
            mask = self.kinds().where(lambda gpu: bool(gpu and gpu.mig))
            return mask.reshape(self.width, self.size)

        return self.memo("instances", compute)

    def kinds(self) -> Column[Gpu | None]:
        return self.gpu_column("kind", Gpu.kind)

    def by_kind(self, number: Callable[..., float], *arguments: Hashable) -> Floats:
        """A GPU array of `number(gpu, *arguments)`, or of `UNSUITED` where there is no GPU."""

        def start() -> Callable[..., Floats]:
            kinds, shape = self.kinds(), (self.width, self.size)

            @functools.lru_cache(_MOST_ARRAYS)
            def compute(number: Callable[..., float], *arguments: Hashable) -> Floats:
                numbers = kinds.map(
                    lambda gpu: number(gpu, *arguments) if gpu else gpu_fit.UNSUITED
                )
                return numbers.astype(np.float32).reshape(shape)

            return compute

        return self.memo("by kind", start)(number, *arguments)

    def allowed_by(self, rules: GpuRules) -> Mask:
        """`GpuRules.allows` for every GPU at once."""

        def compute() -> Mask:
            models = self.gpu_column("model", lambda gpu: gpu.model)
            mask = models.where(lambda model: model is not None and rules.allows_model(model))
            if rules.names_gpus:
                uuids = self.gpu_column("uuid", lambda gpu: gpu.uuid.casefold())
                mask &= ~uuids.among(rules.not_uuids) & (
                    uuids.among(rules.uuids) | (not rules.uuids)
                )
            mask = mask.reshape(self.width, self.size)
            return mask & self.in_pool(rules.pool) if rules.pool else mask

        return self.memo(rules, compute)

    def matching(self, requirements: Requirements) -> Mask:
        mask = self.everywhere()
        for requirement in requirements:
            mask &= columns.meeting(self.label(requirement.key), requirement)
        return mask

    def matching_term(self, term: NodeTerm) -> Mask:
        if not term.match_expressions and not term.match_fields:
            return ~self.everywhere()
        mask = self.matching(term.match_expressions)
        for field in term.match_fields:  # The API allows only metadata.name, with In or NotIn.
            mask &= self.only(field.values) == (field.operator == "In")
        return mask

    def selected_by(self, selector: NodeSelector | None) -> Mask:
        def compute() -> Mask:
            if selector is None:
                return self.everywhere()
            mask = ~self.everywhere()
            for term in selector.node_selector_terms or ():
                mask |= self.matching_term(term)
            return mask

        return self.memo(("selector", selector), compute)

    def _keys_in(self, mapping: Callable[[Node], Iterable[str]]) -> set[str]:
        return set().union(*map(mapping, self.nodes()))
