"""Checks and completes a claim or a template that asks for our GPUs."""

from collections.abc import Iterator

import msgspec

from vgpu_api import claims
from vgpu_api.errors import UnsupportedError
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.resource_claims import Config, DeviceClaim, Opaque
from vgpu_operator.parsing import claim_specs


def admit(body: Body) -> list[str]:
    """Changes a claim or a template in place and returns warnings, or raises InvalidError.

    While its feature gate is off, the API server drops `capacity` without a word, and the request
    would be for a whole GPU. So its amounts are copied into the parameters.
    """
    spec = body.get("spec") or {}
    written = (spec.get("spec") or spec).get("devices") or {}
    devices = msgspec.convert(written, DeviceClaim)
    for name, exactly in claim_specs.gpu_requests(devices).items():
        if exactly.capacity and exactly.capacity.requests:
            parameters = claims.parameters_for(exactly.capacity.requests)
            if (entry := Config(Opaque(claims.DRIVER, parameters), (name,))) not in devices.config:
                # An update is refused unless the bytes are the same, and a patch sorts the keys.
                copied = msgspec.json.decode(msgspec.json.encode(entry, order="sorted"))
                written["config"] = [*(written.get("config") or ()), copied]
    claim_specs.asks_of(devices := msgspec.convert(written, DeviceClaim), {})
    try:
        claim_specs.check(devices)
    except UnsupportedError as error:
        return [f"a pod with this claim will stay Pending: {error}"]
    return list(_overridden(devices))


def _overridden(devices: DeviceClaim) -> Iterator[str]:
    ours = [each for each in devices.config if each.opaque and each.opaque.driver == claims.DRIVER]
    for name in claim_specs.gpu_requests(devices):
        if sum(name in (each.requests or [name]) for each in ours) > 1:
            yield (
                f"request {name} is given amounts in several places, and only its capacity or else "
                "the last config counts; give them all in one"
            )
