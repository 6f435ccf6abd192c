"""Says which nodes take ResourceClaims for their GPUs, and why the others do not."""

import contextlib
from collections.abc import AsyncIterator, Awaitable

from vgpu_api import claims, text
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.resource_claims import ResourceClaim
from vgpu_cli.doctor.findings import Finding, Level, ok
from vgpu_cli.doctor.nodes import Fleet

_TOO_OLD = "its agent is too old; upgrade the chart"


async def check(kube: Kube, fleet: Awaitable[Fleet]) -> AsyncIterator[Finding]:
    """Pods that ask by limits need none of this, so it warns only where somebody has a claim."""
    by_reason: dict[str, list[str]] = {}
    for name, vgpunode in (await fleet).vgpunodes.items():
        reason = "" if vgpunode.status.claims else vgpunode.status.claims_reason or _TOO_OLD
        by_reason.setdefault(reason, []).append(name)
    if able := by_reason.pop("", None):
        yield ok(f"Claims can be served on {text.count(len(able), 'node')}.")
    level = Level.WARNING if by_reason and await _are_used(kube) else Level.OK
    for reason, nodes in by_reason.items():
        cause, _, cure = reason.partition("; ")
        message = f"Only limits can be served, and no claims: {cause}."
        yield Finding(level, message, cure and f"To use claims, {cure}.", nodes)


async def _are_used(kube: Kube) -> bool:
    with contextlib.suppress(KubeError):  # The cluster may lack the API.
        return any(
            request.exactly and request.exactly.device_class_name == claims.DEVICE_CLASS
            for claim in await kube.list(paths.RESOURCE_CLAIMS, ResourceClaim)
            for request in claim.spec.devices.requests
        )
    return False
