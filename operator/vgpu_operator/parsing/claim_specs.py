"""What a ResourceClaim or a template asks for, and the fields of it that we cannot honour."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from vgpu_api import claims, names
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import (
    MOST_DEVICES,
    PCIE_ROOT,
    DeviceClaim,
    DeviceClass,
    Exactly,
)
from vgpu_operator.core.model import cel
from vgpu_operator.core.model.resource_claims import EVERY_DEVICE, DeviceRequest, Match

Classes = Mapping[str, DeviceClass]


class MissingClassError(Exception):
    """A request names a DeviceClass that does not exist, though it may come."""


class Spec(NamedTuple):
    """A claim's requests for our GPUs, those for other devices, and what ties them together."""

    asks: tuple[Ask, ...]  # Each has the name of its request.
    requests: tuple[DeviceRequest, ...]
    matches: tuple[Match, ...]


class Claimed(NamedTuple):
    """What a pod's claims for our GPUs come to, before any of them is allocated."""

    asks: Mapping[str, Ask]  # By container.
    unsupported: str  # Why the pod will stay Pending.


def parse(devices: DeviceClaim, classes: Classes) -> Spec:
    """Raises InvalidError or MissingClassError."""
    check(devices)
    ours, everything = gpu_requests(devices), frozenset(each.name for each in devices.requests)
    return Spec(
        asks=asks_of(devices, classes),
        requests=tuple(
            _request(each.name, each.exactly, classes)
            for each in devices.requests
            if each.exactly and each.name not in ours
        ),
        matches=tuple(
            Match(each.match_attribute, frozenset(each.requests) or everything)
            for each in devices.constraints
        ),
    )


def gpu_requests(devices: DeviceClaim) -> dict[str, Exactly]:
    return {
        each.name: each.exactly
        for each in devices.requests
        if each.exactly and each.exactly.device_class_name == claims.DEVICE_CLASS
    }


def class_names(devices: DeviceClaim) -> set[str]:
    """Those of the alternatives in `firstAvailable` are among them."""
    ways = (way for each in devices.requests for way in (each.exactly, *each.first_available))
    return {way.device_class_name for way in ways if way}


def is_ours(devices: DeviceClaim) -> bool:
    return claims.DEVICE_CLASS in class_names(devices)


def claimed_by(pod: Pod, specs: Mapping[str, DeviceClaim], classes: Classes) -> Claimed | None:
    """`specs` is by the pod's name for each claim. None where no claim is for our GPUs."""
    if not any(map(is_ours, specs.values())):
        return None
    wanted, unsupported = {}, ""
    for own, devices in specs.items():
        try:
            wanted[own] = {ask.container: ask for ask in asks_of(devices, classes)}
            check(devices)
        except UnsupportedError as error:
            unsupported = unsupported or f"claim {own}: {error}"
        except InvalidError as error:
            raise InvalidError(f"claim {own}: {error}") from None
    whole = {own: {name: ask.whole for name, ask in its.items()} for own, its in wanted.items()}
    by_container = {}
    for container in pod.spec.all_containers:
        claims.check_uses(container, whole)
        if used := [wanted[use.claim][use.request] for use in claims.uses_of(container, wanted)]:
            gpus, name = sum(ask.gpus for ask in used), container.name
            by_container[name] = msgspec.structs.replace(used[0], container=name, gpus=gpus)
    return Claimed(by_container, unsupported)


def asks_of(devices: DeviceClaim, classes: Classes) -> tuple[Ask, ...]:
    """One for each request for our GPUs. Our class is known by name, so it need not exist."""
    config = classes.get(claims.DEVICE_CLASS, DeviceClass()).spec.config + devices.config
    asks = tuple(claims.ask_of(name, each, config) for name, each in gpu_requests(devices).items())
    if (count := sum(ask.gpus for ask in asks)) > MOST_DEVICES:
        raise InvalidError(f"it asks for {count} GPUs; a claim holds {MOST_DEVICES} at most")
    return asks


def check(devices: DeviceClaim) -> None:
    for field, cure in _unsupported_in(devices):
        raise UnsupportedError(f"spec.devices.{field} is not supported; {cure}")


def _request(name: str, exactly: Exactly, classes: Classes) -> DeviceRequest:
    if (kind := classes.get(exactly.device_class_name)) is None:
        raise MissingClassError(exactly.device_class_name)
    selectors = tuple(each.cel.expression for each in kind.spec.selectors + exactly.selectors)
    for expression in selectors:
        cel.compiled(expression)
    is_all = exactly.allocation_mode == "All"
    return DeviceRequest(name, selectors, EVERY_DEVICE if is_all else exactly.count)


def _unsupported_in(devices: DeviceClaim) -> Iterator[tuple[str, str]]:
    ours = gpu_requests(devices)
    for position, request in enumerate(devices.requests):
        if (exactly := request.exactly) is None:
            yield f"requests[{position}].firstAvailable", "choose one, and write it under exactly"
            continue
        place = f"requests[{position}].exactly"
        if exactly.admin_access:
            yield f"{place}.adminAccess", "remove it, or leave this pod to another scheduler"
        if exactly.tolerations:
            yield f"{place}.tolerations", "remove them, since vgpu allocates no tainted device"
        if request.name in ours and exactly.selectors:
            cure = f"annotate the pod with {names.MODELS}, {names.GPUS} or {names.POOL}"
            yield f"{place}.selectors for {claims.DEVICE_CLASS}", cure
        if request.name not in ours and exactly.capacity and exactly.capacity.requests:
            yield f"{place}.capacity", "remove it, to ask for whole devices"
        if exactly.allocation_mode != "ExactCount" and (
            request.name in ours or exactly.allocation_mode != "All"
        ):
            yield f"{place}.allocationMode: {exactly.allocation_mode}", "give a count"
    for position, constraint in enumerate(devices.constraints):
        is_about_ours = bool(ours.keys() & (constraint.requests or ours.keys()))
        if not constraint.match_attribute:
            yield f"constraints[{position}].distinctAttribute", "remove it"
        elif is_about_ours and constraint.match_attribute != PCIE_ROOT:
            field = f"constraints[{position}].matchAttribute: {constraint.match_attribute}"
            yield field, f"GPUs can be matched only by {PCIE_ROOT}"
