"""Changes a ResourceClaim, always from the version that the change was worked out for."""

from collections.abc import Callable

import msgspec

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.resource_claims import ResourceClaim
from vgpu_operator.watch.resource_claims import ResourceClaims
from vgpu_operator.writing import claim_patches
from vgpu_operator.writing.writer import Writer

_MOST_WRITES = 20


class ClaimError(Exception):
    """A claim cannot be brought into the state that is wanted."""


class ClaimWriter:
    """Writes to a claim until it is as wanted, and tells the planner of each answer at once."""

    def __init__(self, writer: Writer, known: ResourceClaims) -> None:
        self._writer = writer
        self._known = known

    async def change(self, key: str, next_patch: Callable[[ResourceClaim], Body | None]) -> None:
        """`next_patch` has either metadata or a status, or is None once nothing is left to do."""
        namespace, _, name = key.partition("/")
        path = paths.resource_claim(namespace, name)

        def due() -> tuple[ResourceClaim, Body | None]:
            if (claim := self._known.items.get(key)) is None:
                raise ClaimError(f"claim {key} was deleted")
            return claim, next_patch(claim)

        async def write() -> None:
            claim, patch = due()  # It may have changed while this waited for its turn.
            if patch is None:
                return
            metadata = {"resourceVersion": claim.metadata.resource_version}
            body = msgspec.to_builtins(patch | {"metadata": patch.get("metadata", {}) | metadata})
            try:
                answer = await claim_patches.send(self._writer.kube, path, body)
                self._known.claim_read(msgspec.json.decode(answer, type=ResourceClaim))
            except KubeError as error:
                if not error.is_outdated:
                    raise
                self._known.claim_read(await self._writer.kube.get(path, ResourceClaim))

        for _ in range(_MOST_WRITES):
            if due()[1] is None:
                return
            try:
                await self._writer.send(write)
            except KubeError as error:
                raise ClaimError(f"claim {key}: {error}") from None
        raise ClaimError(f"claim {key} keeps changing")
