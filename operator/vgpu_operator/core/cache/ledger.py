"""What takes room on which node."""

import contextlib
import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

from vgpu_api.k8s import selectors
from vgpu_operator.core import pacing
from vgpu_operator.core.cache.node_table import NodeTable
from vgpu_operator.core.cache.pod_table import PodTable
from vgpu_operator.core.cache.quotas import Quotas
from vgpu_operator.core.model.allocations import Allocation, State
from vgpu_operator.core.model.devices import Offers
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.nodes import Inventory, Node
from vgpu_operator.core.model.pods import Footprint, Labels, PodTerm, Shape
from vgpu_operator.core.model.policies import Cap
from vgpu_operator.core.model.storage import Storage

K = TypeVar("K", bound=Hashable)


class AllocationIndex(Generic[K]):
    """For each key, such as a host port, the allocations that have it, by UID."""

    def __init__(self) -> None:
        self._allocations: dict[K, dict[str, Allocation]] = {}

    def __getitem__(self, key: K) -> Mapping[str, Allocation]:
        return self._allocations.get(key, {})

    def __contains__(self, key: K) -> bool:
        return key in self._allocations

    def set(self, key: K, allocation: Allocation, *, present: bool) -> None:
        allocations = self._allocations.setdefault(key, {})
        if present:
            allocations[allocation.uid] = allocation
        else:
            allocations.pop(allocation.uid, None)
        if not allocations:
            del self._allocations[key]

    def copy(self) -> "AllocationIndex[K]":
        twin = AllocationIndex[K]()
        twin._allocations = {key: dict(each) for key, each in self._allocations.items()}
        return twin


class Ledger:
    """The nodes with their allocations. Changes that are made inside a `trial` are undone."""

    def __init__(self) -> None:
        self.node_infos: dict[str, NodeInfo] = {}
        self.allocations: dict[str, Allocation] = {}
        self.namespaces: dict[str, Labels] = {}
        self.storage = Storage()
        self.offers: dict[str, Offers] = {}
        """By node, the devices of other drivers."""
        self.by_port: AllocationIndex[tuple[str, int]] = AllocationIndex()
        self.by_claim: AllocationIndex[str] = AllocationIndex()
        self.by_chosen_volume: AllocationIndex[str] = AllocationIndex()
        self.by_gang: AllocationIndex[str] = AllocationIndex()
        self.quotas = Quotas()
        self._by_resource_claim: AllocationIndex[str] = AllocationIndex()
        self._by_term: AllocationIndex[PodTerm] = AllocationIndex()
        self._terms_by_label: dict[tuple[str, str] | None, set[PodTerm]] = {}
        self._nodes: NodeTable | None = None
        self._pods: PodTable | None = None
        self._unwritten: set[str] = set()
        self._journal: list[tuple[str, Allocation | None]] | None = None

    def copy(self) -> "Ledger":
        """The copy shares the namespaces, the storage and the offers. No trial may be under way."""
        nodes, twin = self.nodes, copy.copy(self)
        twin.node_infos, twin.allocations = dict(self.node_infos), dict(self.allocations)
        twin.by_port, twin.by_claim = self.by_port.copy(), self.by_claim.copy()
        twin.by_chosen_volume, twin._by_term = self.by_chosen_volume.copy(), self._by_term.copy()
        twin._terms_by_label = {label: set(terms) for label, terms in self._terms_by_label.items()}
        twin.quotas, twin._unwritten = self.quotas.copy(), set()
        twin.by_gang, twin._by_resource_claim = self.by_gang.copy(), self._by_resource_claim.copy()
        twin._nodes = nodes.copy()
        twin._pods = self._pods and self._pods.copy()
        return twin

    @property
    def nodes(self) -> NodeTable:
        if self._nodes is None:
            self._nodes = NodeTable(self.node_infos.values())
        else:
            for name in self._unwritten:
                self._nodes.update(self.node_info(name))
        self._unwritten.clear()
        return self._nodes

    @property
    def pods(self) -> PodTable:
        if self._pods is None:
            self._pods = PodTable(self.nodes, self.namespaces)
        return self._pods

    def node_info(self, name: str) -> NodeInfo:
        return self.node_infos.get(name) or NodeInfo(name=name)

    def holders_of(self, claim: str) -> list[Allocation]:
        """A fence only keeps a claim's devices from others, so it is not among them."""
        holders = self._by_resource_claim[claim].values()
        return [each for each in holders if each.state is not State.FENCED]

    def set_node(self, name: str, node: Node | None) -> None:
        self._store(msgspec.structs.replace(self.node_info(name), node=node))

    def set_inventory(self, name: str, inventory: Inventory | None) -> None:
        self._store(node_info := msgspec.structs.replace(self.node_info(name), inventory=inventory))
        for allocation in node_info.allocations.values():
            self.quotas.count(allocation, node_info.gpus)

    def set_caps(self, caps: Mapping[str, Sequence[Cap]]) -> None:
        """`caps` has the GPU keys of the ResourceQuotas, by namespace."""
        come_or_gone, self.quotas.caps = caps.keys() ^ self.quotas.caps.keys(), caps
        if come_or_gone:
            for allocation in self.allocations.values():
                if allocation.namespace in come_or_gone:
                    self.quotas.count(allocation, self.node_infos[allocation.node].gpus)

    def set_measured(self, name: str, percent: Mapping[str, float]) -> None:
        if percent != (node_info := self.node_info(name)).measured:
            self._store(msgspec.structs.replace(node_info, measured=percent))

    def book(self, allocation: Allocation) -> None:
        """Replaces whatever was booked under the same UID."""
        self._note(allocation.uid)
        self._set(allocation.uid, allocation)

    def book_for_good(self, allocation: Allocation) -> None:
        """No trial undoes this, not even one that is under way."""
        self._set(allocation.uid, allocation)

    def release(self, uid: str) -> None:
        if uid in self.allocations:
            self._note(uid)
            self._set(uid, None)

    @contextlib.contextmanager
    def trial(self) -> Iterator[None]:
        """However it ends, each allocation that changed inside it gets its old value back."""
        outermost = self._journal is None
        self._journal = self._journal or []
        savepoint = self.savepoint()
        try:
            yield
        finally:
            self.restore(savepoint)
            if outermost:
                self._journal = None

    @contextlib.contextmanager
    def without(self, uids: Iterable[str]) -> Iterator[None]:
        """Begins a trial in which these allocations are released."""
        with self.trial():
            for uid in pacing.paced(uids):
                self.release(uid)
            yield

    def savepoint(self) -> int:
        """Returns a point inside a trial, to which `restore` goes back."""
        return len(self._journal or ())

    def restore(self, savepoint: int) -> None:
        if self._journal:
            for uid, allocation in dict(reversed(self._journal[savepoint:])).items():
                self._set(uid, allocation)
            del self._journal[savepoint:]

    def selects(self, term: PodTerm, pod: Footprint) -> bool:
        namespace_labels = self.namespaces.get(pod.namespace, {})
        return term.covers(pod.namespace, namespace_labels) and selectors.matches(
            term.selector, dict(pod.labels)
        )

    def terms_selecting(self, pod: Footprint) -> Iterator[PodTerm]:
        """Yields those of the booked pods' terms that are about this pod."""
        if self._terms_by_label:
            for label in None, ("", pod.namespace), *pod.labels:
                terms = self._terms_by_label.get(label, ())
                yield from (term for term in terms if self.selects(term, pod))

    def required_terms_selecting(self, shape: Shape) -> frozenset[PodTerm]:
        """These terms, its own and the booked pods', are all that its labels mean for its fit."""
        own = [term for term in shape.required_terms if self.selects(term, shape.footprint)]
        theirs = [term for term in self.terms_selecting(shape.footprint) if not term.weight]
        return frozenset(own + theirs)

    def concerns(self, shape: Shape, other: Footprint) -> bool:
        """Whether either pod has a required term that is about the other."""
        return any(self.selects(term, other) for term in shape.required_terms) or any(
            self.selects(term, shape.footprint) for term in other.anti_affinity
        )

    def _note(self, uid: str) -> None:
        if self._journal is not None:
            self._journal.append((uid, self.allocations.get(uid)))

    def _set(self, uid: str, allocation: Allocation | None) -> None:
        before = self.allocations.get(uid)
        if before and allocation and before.takes_same_room(allocation):
            if before.membership.gang:  # It may be another by now.
                self.by_gang.set(before.membership.gang, before, present=False)
            self._restate(allocation)
            return
        if before:
            del self.allocations[uid]
            self._store(self.node_infos[before.node].without_allocation(uid))
            self._index(before, present=False)
            self.quotas.discount(before)
            if self._pods:
                self._pods.remove(uid)
        if allocation:
            self._store(self.node_info(allocation.node).with_allocation(allocation))
            self._record(allocation)

    def _restate(self, allocation: Allocation) -> None:
        """Every pod changes its state a few times, which needs none of the sums to be redone."""
        node_info = self.node_infos[allocation.node].restated(allocation)
        self.node_infos[allocation.node] = node_info
        if self._nodes and node_info.name not in self._unwritten:
            self._nodes.restate(node_info)
        self._record(allocation)

    def _record(self, allocation: Allocation) -> None:
        self.allocations[allocation.uid] = allocation
        self._index(allocation, present=True)
        if self.quotas.caps:
            self.quotas.count(allocation, self.node_infos[allocation.node].gpus)
        if self._pods is None or self._pods.full:
            self._pods = None
        else:
            self._pods.set(allocation)

    def _store(self, node_info: NodeInfo) -> None:
        if node_info.node or node_info.inventory or node_info.allocations:
            self.node_infos[node_info.name] = node_info
        else:
            self.node_infos.pop(node_info.name, None)
        if self._nodes and self._nodes.has_place_for(node_info):
            self._unwritten.add(node_info.name)
        else:
            self._nodes = self._pods = None

    def _index(self, allocation: Allocation, *, present: bool) -> None:
        footprint = allocation.footprint
        if gang := allocation.membership.gang:
            self.by_gang.set(gang, allocation, present=present)
        for port in footprint.ports:
            self.by_port.set((port.protocol, port.port), allocation, present=present)
        for claim in footprint.claims:
            self.by_claim.set(claim.key, allocation, present=present)
        for choice in allocation.volume_choices:
            self.by_chosen_volume.set(choice.volume, allocation, present=present)
        for hold in allocation.resource_claims:
            self._by_resource_claim.set(hold.key, allocation, present=present)
        for term in footprint.anti_affinity + footprint.preferred_terms:
            self._by_term.set(term, allocation, present=present)
            label = _label_required_by(term)
            terms = self._terms_by_label.setdefault(label, set())
            if term in self._by_term:
                terms.add(term)
            else:
                terms.discard(term)
            if not terms:
                del self._terms_by_label[label]


def _label_required_by(term: PodTerm) -> tuple[str, str] | None:
    """The namespace counts as a label without a key."""
    for requirement in term.selector:
        if requirement.operator == "In" and len(requirement.values) == 1:
            return requirement.key, requirement.values[0]
    alone = term.namespace_selector is None and len(term.namespaces) == 1
    return ("", term.namespaces[0]) if alone else None
