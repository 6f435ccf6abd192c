"""Finds the MIG instances of one GPU. It creates and changes none."""

import math
from typing import NamedTuple

import msgspec

from vgpu_agent.gpus import nvml
from vgpu_agent.gpus.cards import Card, InstanceIds
from vgpu_agent.gpus.nvml import Handle, Library, NvmlError, api
from vgpu_api import mig
from vgpu_api.vgpunodes import Instance


class Found(NamedTuple):
    """The instances of one GPU with their handles, and the error of any that did not answer."""

    cards: list[tuple[Card, Handle]]
    error: str


def read(library: Library, handle: Handle, parent: Card) -> Found:
    cards, error = [], ""
    most = nvml.optional(library.nvmlDeviceGetMaxMigDeviceCount, handle) or 0
    for position in range(most):
        try:
            own = library.nvmlDeviceGetMigDeviceHandleByIndex(handle, position)
            cards.append((_card(library, own, parent, position, most), own))
        except NvmlError as failure:
            if failure.value != api.NVML_ERROR_NOT_FOUND:  # That is an empty position.
                error = nvml.name_of(failure)
    total = sum(card.instance.share for card, _ in cards if card.instance)
    return Found([(_with_share_of(card, max(1, total)), own) for card, own in cards], error)


def _card(library: Library, handle: Handle, parent: Card, position: int, most: int) -> Card:
    """`most` is how many instances the GPU can have, and so how many parts its compute has."""
    attributes = library.nvmlDeviceGetAttributes(handle)
    compute = min(1, attributes.computeInstanceSliceCount / most)
    # Without privilege, NVML hides the size of a GPU in MIG mode.
    memory = min(1, attributes.memorySizeMB / parent.memory_mib) if parent.memory_mib else compute
    instance = Instance(
        profile=mig.profile_in(library.nvmlDeviceGetName(handle).rpartition("MIG ")[2]),
        parent=parent.uuid,
        position=position,
        memory_percent=int(100 * memory),
        cores=int(100 * compute),
        share=max(memory, compute),
    )
    return msgspec.structs.replace(
        parent,
        uuid=library.nvmlDeviceGetUUID(handle),
        memory_mib=attributes.memorySizeMB,
        mig=False,
        instance=instance,
        ids=InstanceIds(
            library.nvmlDeviceGetGpuInstanceId(handle),
            library.nvmlDeviceGetComputeInstanceId(handle),
        ),
    )


def _with_share_of(card: Card, total: float) -> Card:
    """Rounds down, so that all the instances of a GPU never cost more than that GPU."""
    assert card.instance
    share = math.floor(1000 * card.instance.share / total) / 1000
    return msgspec.structs.replace(
        card, instance=msgspec.structs.replace(card.instance, share=share)
    )
