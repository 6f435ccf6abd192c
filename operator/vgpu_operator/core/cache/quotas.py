"""What each namespace's slices add up to, against the GPU keys of its ResourceQuotas."""

import contextlib
import copy
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence

from vgpu_api.k8s import selectors
from vgpu_api.slices import Load
from vgpu_operator.core.model.allocations import Allocation
from vgpu_operator.core.model.nodes import Gpu
from vgpu_operator.core.model.pods import Footprint
from vgpu_operator.core.model.policies import Cap, Measure

Spend = tuple[int, ...]
"""One amount for each `Measure`."""

NOTHING: Spend = (0,) * len(Measure)


def spend_of(loads: Mapping[str, Load], gpus: Iterable[Gpu]) -> Spend:
    known = {gpu.uuid: gpu for gpu in gpus if gpu.size_mib}
    shares = [_percentages(load, known.get(uuid)) for uuid, load in loads.items()]
    return (
        sum(load.slots for load in loads.values()),
        sum(load.memory_mib for load in loads.values()),
        sum(memory for memory, _ in shares),
        sum(cores for _, cores in shares),
    )


def _percentages(load: Load, gpu: Gpu | None) -> tuple[int, int]:
    """Of memory and of compute. Those of a MIG instance are of its whole GPU."""
    if gpu and gpu.mig:
        return gpu.mig.memory_percent, gpu.mig.cores
    return -(-100 * load.memory_mib // gpu.size_mib) if gpu else 0, load.cores


def fits(spend: Spend, left: Mapping[Cap, int]) -> bool:
    return all(spend[cap.measure] <= amount for cap, amount in left.items())


class Quotas:
    """What the allocations of one ledger spend, in the namespaces that have a cap."""

    def __init__(self) -> None:
        self.caps: Mapping[str, Sequence[Cap]] = {}
        self._spends: dict[str, Spend] = {}
        self._totals: dict[str, dict[tuple[tuple[str, str], ...], Spend]] = {}
        """By namespace, and by the scopes that its pods are in."""
        self._kept: frozenset[str] = frozenset()

    def copy(self) -> "Quotas":
        twin = copy.copy(self)
        twin._spends = dict(self._spends)
        twin._totals = {namespace: dict(totals) for namespace, totals in self._totals.items()}
        return twin

    @contextlib.contextmanager
    def keeping(self, namespace: str) -> Iterator[None]:
        """While victims are tried out, none of them frees any of this namespace's quota."""
        self._kept = frozenset(self._spends if namespace in self.caps else ())
        try:
            yield
        finally:
            self._kept = frozenset()

    def count(self, allocation: Allocation, gpus: Iterable[Gpu]) -> None:
        """Replaces what was counted for the same pod."""
        self.discount(allocation)
        capped = allocation.counts.quota and allocation.namespace in self.caps
        if capped and allocation.loads and allocation.uid not in self._kept:
            self._spends[allocation.uid] = spend = spend_of(allocation.loads, gpus)
            self._add(allocation.footprint, spend)

    def discount(self, allocation: Allocation) -> None:
        if allocation.uid not in self._kept and (spend := self._spends.pop(allocation.uid, None)):
            self._add(allocation.footprint, tuple(-amount for amount in spend))

    def used(self, namespace: str, cap: Cap) -> int:
        return cap.used_by_others + sum(
            total[cap.measure]
            for scopes, total in self._totals.get(namespace, {}).items()
            if selectors.matches(cap.scopes, dict(scopes))
        )

    def left_for(self, pod: Footprint) -> dict[Cap, int]:
        """No amount is below zero, so that a cap holds back only what adds to it."""
        return {
            cap: max(0, cap.hard - self.used(pod.namespace, cap))
            for cap in self.caps.get(pod.namespace, ())
            if cap.covers(pod)
        }

    def _add(self, pod: Footprint, spend: Spend) -> None:
        totals = self._totals.setdefault(pod.namespace, {})
        totals[pod.scopes] = tuple(map(operator.add, totals.get(pod.scopes, NOTHING), spend))
        if totals[pod.scopes] == NOTHING:
            del totals[pod.scopes]
        if not totals:
            del self._totals[pod.namespace]
