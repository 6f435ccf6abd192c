"""The options that VGPUProfiles give this node. crds/vgpuprofiles.yaml describes each."""

from collections.abc import Iterable, Mapping
from typing import Any

import msgspec

from vgpu_api.k8s import selectors
from vgpu_api.k8s.objects import Model, Object
from vgpu_api.k8s.selectors import LabelSelector
from vgpu_api.vgpunodes import DEFAULT_SLOTS


class VGPUProfile(Object, frozen=True):
    """Options for the nodes that its selector matches."""

    spec: dict[str, Any] = {}


class Profile(Model, frozen=True):
    """The options in force on this node, from all matching VGPUProfiles."""

    slots_per_gpu: int = msgspec.field(default=DEFAULT_SLOTS, name="slotsPerGPU")
    reserved_memory_mib: int = msgspec.field(default=0, name="reservedMemoryMiB")
    memory_scaling: float = 1.0
    excluded_gpus: tuple[str | int, ...] = msgspec.field(default=(), name="excludedGPUs")
    memory_mib: int | None = msgspec.field(default=None, name="memoryMiB")
    cost: float = 1.0
    pool: str = ""
    mig_strategy: str = "mixed"
    driver_limits: bool = False
    watchdog: str = "evict"
    evict_after_seconds: int = 60


def merge(profiles: Iterable[VGPUProfile], node_labels: Mapping[str, str]) -> Profile:
    options: dict[str, Any] = {}
    for profile in sorted(profiles, key=lambda each: (each.spec.get("priority", 0), each.key)):
        selector = msgspec.convert(profile.spec.get("nodeSelector", {}), LabelSelector)
        if selectors.matches(selector.requirements, node_labels):
            options |= profile.spec
    return msgspec.convert(options, Profile)
