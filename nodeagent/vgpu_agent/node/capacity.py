"""What this node advertises: to the kubelet as slots, and to the operator as GPUs and totals."""

import collections
import dataclasses
import math
from collections.abc import Container, Mapping, Sequence

import msgspec

from vgpu_agent.gpus.cards import Card
from vgpu_agent.gpus.faults import Fault
from vgpu_agent.gpus.sensor import Survey
from vgpu_agent.node import slots
from vgpu_agent.node.allocatable import Allocatable
from vgpu_agent.node.profile import Profile
from vgpu_api import names
from vgpu_api.asks import MAX_GPUS
from vgpu_api.k8s.objects import Condition
from vgpu_api.k8s.quantity import LARGEST, MIB
from vgpu_api.k8s.requests import Amounts
from vgpu_api.vgpunodes import GpuStatus

_NO_INSTANCES = "it is in MIG mode; turn MIG off to share it, or create instances on it"
_TOO_MANY = f"a node offers at most {MAX_GPUS} GPUs and instances; make fewer and larger ones"


@dataclasses.dataclass(frozen=True)
class AdvertisedGpu:
    """One GPU, and what the operator is told of it."""

    card: Card
    status: GpuStatus


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The GPUs by UUID, what they come to for the kubelet, and why other GPUs are left out."""

    gpus: dict[str, AdvertisedGpu] = dataclasses.field(default_factory=dict)
    allocatable: Allocatable = dataclasses.field(default_factory=Allocatable)
    skipped: Condition | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Allocated:
    """What the pods on this node hold, or are about to."""

    requests: Amounts
    containers: collections.Counter[str]  # By GPU.
    slots: set[str]
    awaited: set[str]  # The GPUs of the pods that the kubelet has yet to admit.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Inputs:
    """Everything on which the capacity depends."""

    survey: Survey
    cards: Sequence[Card]  # Those of the survey, and those that have failed and left it.
    faults: Mapping[str, Fault]
    outage: str
    foreign_mib: Mapping[str, int]
    profile: Profile
    in_conflict: bool
    is_closed: bool  # The operator is offered no slots, but the kubelet keeps them.
    cdi: Container[str]  # The UUIDs of the GPUs that are handed over by CDI.
    has_gpu_operator: bool
    allocated: Allocated
    spare: Amounts  # What shrunk pods still request, and others may have.


def compute(inputs: Inputs, before: Allocatable) -> Capacity:
    skipped = dict(inputs.survey.unreadable)
    gpus: dict[str, AdvertisedGpu] = {}
    for card in inputs.cards:
        if card.uuid not in inputs.survey.readings:  # It is listed with its fault.
            skipped.pop(card.index, None)
    for card in sorted(inputs.cards, key=_order):
        in_use = inputs.allocated.containers[card.uuid] > 0
        if card.mig:
            if all(each.parent != card.uuid for each in inputs.cards):
                skipped.setdefault(card.index, _NO_INSTANCES)
        elif not in_use and (flaw := _flaw_of(card, inputs)):
            skipped[card.index] = flaw
        elif in_use or not _is_excluded(card, inputs.profile):
            if len(gpus) < MAX_GPUS:
                gpus[card.uuid] = AdvertisedGpu(card, _status(card, inputs))
            else:
                skipped[card.index] = _TOO_MANY
    allocatable = Allocatable(
        slots={slot: ok for gpu in gpus.values() for slot, ok in _slots(gpu, inputs).items()},
        totals=_totals(list(gpus.values()), inputs),
        ceiling_mib={uuid: _ceiling_mib(gpu.card, inputs, before) for uuid, gpu in gpus.items()},
    )
    return Capacity(gpus, allocatable, _skipped(skipped))


def _order(card: Card) -> tuple[int, int]:
    return card.index, card.instance.position if card.instance else -1


def _flaw_of(card: Card, inputs: Inputs) -> str:
    if not _physical_mib(card, inputs.profile):
        return "NVML reports no memory size; set memoryMiB in a VGPUProfile"
    siblings = (c.ids for c in inputs.cards if c.parent == card.parent and c is not card)
    if card.ids and any(ids and ids.gpu_instance == card.ids.gpu_instance for ids in siblings):
        return "some of its compute instances share their memory; give each GPU instance just one"
    return ""


def _is_excluded(card: Card, profile: Profile) -> bool:
    names = GpuStatus(
        uuid=card.uuid,
        index=card.index,
        mig=card.instance or msgspec.UNSET,
        memory_mib=0,
        healthy=True,
    )
    return names.is_among(profile.excluded_gpus)


def _profile_for(card: Card, profile: Profile) -> Profile:
    """An instance goes to one container, at its own size and for its share of the cost."""
    if card.instance is None:
        return profile
    cost = max(0.001, math.floor(round(1000 * profile.cost * card.instance.share, 6)) / 1000)
    return msgspec.structs.replace(
        profile, slots_per_gpu=1, reserved_memory_mib=0, memory_scaling=1, cost=cost
    )


def _physical_mib(card: Card, profile: Profile) -> int:
    return card.memory_mib or profile.memory_mib or 0


def _slot_count(card: Card, inputs: Inputs) -> int:
    is_shared = not (inputs.in_conflict or _is_excluded(card, inputs.profile))
    return _profile_for(card, inputs.profile).slots_per_gpu if is_shared else 0


def _status(card: Card, inputs: Inputs) -> GpuStatus:
    profile, fault = _profile_for(card, inputs.profile), inputs.faults.get(card.uuid)
    foreign_mib = inputs.foreign_mib.get(card.uuid, 0)
    usable_mib = max(0, _physical_mib(card, profile) - profile.reserved_memory_mib - foreign_mib)
    is_single = profile.mig_strategy == "single"
    instance = card.instance and msgspec.structs.replace(card.instance, counts_as_gpu=is_single)
    return GpuStatus(
        uuid=card.uuid,
        index=card.index,
        model=card.model,
        memory_mib=int(usable_mib * profile.memory_scaling),
        max_slice_mib=usable_mib if profile.memory_scaling > 1 else 0,
        foreign_mib=foreign_mib,
        slots=0 if inputs.is_closed else _slot_count(card, inputs),
        cost=profile.cost,
        healthy=not (fault or inputs.outage),
        reason=fault.reason if fault else inputs.outage,
        fault=fault.id if fault else "",
        cdi=card.uuid in inputs.cdi,
        pcie_root=card.pcie_root,
        topology=card.topology,
        mig=instance or msgspec.UNSET,
    )


def _slots(gpu: AdvertisedGpu, inputs: Inputs) -> dict[str, bool]:
    """The health of each slot. Bound pods have enough, and healthy ones until admitted."""
    uuid, allocated = gpu.card.uuid, inputs.allocated
    count = max(_slot_count(gpu.card, inputs), allocated.containers[uuid])
    ids = {slots.slot_id(uuid, number) for number in range(count)}
    ids |= {slot for slot in allocated.slots if slots.gpu_of(slot) == uuid}
    return dict.fromkeys(ids, gpu.status.healthy or uuid in allocated.awaited)


def _ceiling_mib(card: Card, inputs: Inputs, before: Allocatable) -> int:
    """The ceiling does not fall while the GPU has pods, which were booked against it."""
    earlier_mib = before.ceiling_mib.get(card.uuid, 0)
    least_mib = earlier_mib if inputs.allocated.containers[card.uuid] else 0
    profile = _profile_for(card, inputs.profile)
    return max(least_mib, int(_physical_mib(card, profile) * profile.memory_scaling))


def _totals(gpus: Sequence[AdvertisedGpu], inputs: Inputs) -> Amounts:
    """A restarted kubelet kills the pods that no longer fit, so nothing falls below their sum."""
    totals = {names.MEMORY: 0, names.MEMORY_PERCENT: 0, names.CORES: len(gpus) * 100}
    for gpu in gpus:
        profile = _profile_for(gpu.card, inputs.profile)
        usable_mib = max(0, _physical_mib(gpu.card, profile) - profile.reserved_memory_mib)
        totals[names.MEMORY] += int(usable_mib * profile.memory_scaling) * MIB
        totals[names.MEMORY_PERCENT] += math.floor(100 * profile.memory_scaling)
    if inputs.has_gpu_operator:
        totals[names.GPU_OPERATOR_MARK] = len(gpus)
    requested = inputs.allocated.requests
    return {
        name: min(LARGEST, max(total + inputs.spare.get(name, 0), requested.get(name, 0)))
        for name, total in totals.items()
    }


def _skipped(reasons: Mapping[int, str]) -> Condition | None:
    message = "; ".join(f"skipped GPU {index}: {why}" for index, why in sorted(reasons.items()))
    return Condition("GPUsSkipped", "True", "Unusable", message) if message else None
