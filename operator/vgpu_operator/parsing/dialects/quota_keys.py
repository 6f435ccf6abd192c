"""The GPU keys of a ResourceQuota, ours and other projects'."""

import collections
from collections.abc import Mapping

from vgpu_api import names
from vgpu_api.k8s import quantity, selectors
from vgpu_api.k8s.objects import Quantities, Quantity
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.parsing.dialects import hami, koordinator, volcano
from vgpu_operator.parsing.dialects.options import DialectOptions

_MEASURED = {
    Measure.GPUS: (names.GPU, hami.COUNT, volcano.COUNT, koordinator.COUNT),
    Measure.MEMORY: (names.MEMORY, hami.MEMORY, volcano.MEMORY, koordinator.MEMORY),
    Measure.PERCENT: (
        names.MEMORY_PERCENT,
        hami.PERCENT,
        volcano.PERCENT,
        koordinator.PERCENT,
        koordinator.BOTH,
    ),
    Measure.CORES: (names.CORES, hami.CORES, volcano.CORES, koordinator.CORES, koordinator.BOTH),
}


Kept = Mapping[tuple[tuple[tuple[str, str], ...], str], int]
"""What a namespace's translated pods keep of foreign resources, by their scopes and resource."""


def caps_of(source: ResourceQuota, options: DialectOptions, kept: Kept | None = None) -> list[Cap]:
    spec = source.spec
    scopes = spec.requirements
    caps = []
    for key, hard in spec.hard.items():
        resource = options.usual_name(key.removeprefix("requests.").removeprefix("limits."))
        for measure, resources in _MEASURED.items():
            if resource not in resources:
                continue
            # Kubernetes counts the old stack's pods and ours alike, and we count ours by slices.
            counted = 0 if resource in names.RESOURCES else source.status.used.get(key, 0)
            ours = sum(
                amount
                for (pod_scopes, name), amount in (kept or {}).items()
                if key == f"requests.{name}" and selectors.matches(scopes, dict(pod_scopes))
            )
            most = _converted(resource, quantity.parse(hard), options)
            used = _converted(resource, max(0, quantity.parse(counted) - ours), options)
            if measure is Measure.MEMORY and _is_in_bytes(hard):
                most = quantity.parse(hard) // quantity.MIB
            caps.append(Cap(source.metadata.name, key, measure, scopes, most, used))
    return caps


def totals(given: Quantities, options: DialectOptions) -> collections.Counter[Measure]:
    """Adds up a list of resources. Volcano's can have each one again as `requests.NAME`."""
    once = {options.usual_name(key.removeprefix("requests.")): n for key, n in given.items()}
    found = collections.Counter[Measure]()
    for measure, resources in _MEASURED.items():
        for resource in once.keys() & resources:
            found[measure] += _converted(resource, quantity.parse(once[resource]), options)
    return found


def _is_in_bytes(amount: Quantity) -> bool:
    """Says whether an amount was meant as bytes. Read as MiB, 4Gi would be no limit at all."""
    return str(amount).endswith(("Mi", "Gi", "Ti")) or quantity.parse(amount) >= 10**9


def _converted(resource: str, amount: int, options: DialectOptions) -> int:
    """Returns an amount of memory in MiB, and any other amount as it is."""
    if resource in (names.MEMORY, koordinator.MEMORY):
        return amount // quantity.MIB
    factors = {
        hami.MEMORY: options.hami_memory_factor,
        volcano.MEMORY: options.volcano_memory_factor,
    }
    return amount * factors.get(resource, 1)
