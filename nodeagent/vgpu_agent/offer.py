"""What this node offers: to the kubelet as slots, and to the operator as GPUs and totals."""

import collections
import dataclasses
import math
from collections.abc import Container, Mapping, Sequence

from vgpu_agent.gpus.cards import Card
from vgpu_agent.gpus.faults import Fault
from vgpu_agent.gpus.sensor import Survey
from vgpu_agent.kubelet import slots
from vgpu_agent.profile import Profile
from vgpu_api import names
from vgpu_api.objects import Condition
from vgpu_api.quantity import LARGEST, MIB
from vgpu_api.requests import Amounts
from vgpu_api.vgpunodes import GpuStatus


@dataclasses.dataclass(frozen=True)
class OfferedGpu:
    card: Card
    status: GpuStatus
    slots: tuple[str, ...]
    ceiling_mib: int  # The physical memory, scaled.


@dataclasses.dataclass(frozen=True)
class Offer:
    gpus: dict[str, OfferedGpu] = dataclasses.field(default_factory=dict)
    totals: Amounts = dataclasses.field(default_factory=dict)
    skipped: Condition | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Booked:
    """What the pods on this node hold, or are about to."""

    requests: Amounts
    containers: collections.Counter[str]  # By GPU.
    slots: set[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Circumstances:
    survey: Survey
    faults: Mapping[str, Fault]
    outage: str
    foreign_mib: Mapping[str, int]
    profile: Profile
    in_conflict: bool
    awaits_runtime: bool
    cdi: Container[str]  # The UUIDs of the GPUs that are handed over by CDI.
    has_gpu_operator: bool
    booked: Booked


def make(now: Circumstances, before: Offer) -> Offer:
    cards = {uuid: fault.card for uuid, fault in now.faults.items()}
    cards |= {card.uuid: card for card in now.survey.cards}
    skipped = dict(now.survey.unreadable)
    gpus = {}
    for card in sorted(cards.values(), key=lambda card: card.index):
        skipped.pop(card.index, None)
        earlier = before.gpus.get(card.uuid)
        in_use = now.booked.containers[card.uuid] > 0
        physical_mib = card.memory_mib or now.profile.memory_mib or 0
        if card.mig:
            skipped[card.index] = "it is in MIG mode; turn MIG off to share it"
        elif not physical_mib and not in_use:
            skipped[card.index] = "NVML reports no memory size; set memoryMiB in a VGPUProfile"
        elif in_use or not now.profile.excludes(card.uuid, card.index):
            # A slice that was booked under an earlier profile must still be admitted.
            least_ceiling_mib = earlier.ceiling_mib if earlier and in_use else 0
            gpus[card.uuid] = _offered(card, physical_mib, least_ceiling_mib, now)
    return Offer(gpus, _totals(list(gpus.values()), now), _skipped(skipped))


def _offered(
    card: Card, physical_mib: int, least_ceiling_mib: int, now: Circumstances
) -> OfferedGpu:
    profile, fault = now.profile, now.faults.get(card.uuid)
    foreign_mib = now.foreign_mib.get(card.uuid, 0)
    usable_mib = max(0, physical_mib - profile.reserved_memory_mib - foreign_mib)
    closed = now.in_conflict or profile.excludes(card.uuid, card.index)
    open_slots = 0 if closed else profile.slots_per_gpu
    status = GpuStatus(
        uuid=card.uuid,
        index=card.index,
        model=card.model,
        memory_mib=int(usable_mib * profile.memory_scaling),
        max_slice_mib=usable_mib if profile.memory_scaling > 1 else 0,
        foreign_mib=foreign_mib,
        # The kubelet keeps its slots meanwhile, or it would fail a pod that is on its way.
        slots=0 if now.awaits_runtime else open_slots,
        cost=profile.cost,
        healthy=not (fault or now.outage),
        reason=fault.reason if fault else now.outage,
        fault=fault.id if fault else "",
        cdi=card.uuid in now.cdi,
        topology=card.topology,
    )
    # The kubelet fails a pod whose slots are gone when it admits it, as it does after a reboot.
    count = max(open_slots, now.booked.containers[card.uuid])
    ids = {slots.slot_id(card.uuid, number) for number in range(count)}
    ids |= {slot for slot in now.booked.slots if slots.gpu_of(slot) == card.uuid}
    ceiling_mib = max(least_ceiling_mib, int(physical_mib * profile.memory_scaling))
    return OfferedGpu(card, status, tuple(sorted(ids)), ceiling_mib)


def _totals(gpus: Sequence[OfferedGpu], now: Circumstances) -> Amounts:
    """A restarted kubelet kills the pods that no longer fit, so nothing falls below their sum."""
    scaling, reserved_mib = now.profile.memory_scaling, now.profile.reserved_memory_mib
    physical = (gpu.card.memory_mib or now.profile.memory_mib or 0 for gpu in gpus)
    totals = {
        names.MEMORY: sum(int(max(0, mib - reserved_mib) * scaling) for mib in physical) * MIB,
        names.MEMORY_PERCENT: len(gpus) * math.floor(100 * scaling),
        names.CORES: len(gpus) * 100,
    }
    if now.has_gpu_operator:
        totals[names.GPU_OPERATOR_MARK] = len(gpus)
    return {
        name: max(total, min(LARGEST, now.booked.requests.get(name, 0)))
        for name, total in totals.items()
    }


def _skipped(reasons: Mapping[int, str]) -> Condition | None:
    message = "; ".join(f"skipped GPU {index}: {why}" for index, why in sorted(reasons.items()))
    return Condition("GPUsSkipped", "True", "Unusable", message) if message else None
