"""Gets a placed pod's unbound claims their volumes, before the pod is bound."""

import asyncio
from collections.abc import Callable

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s import storage
from vgpu_api.k8s.storage import Claim
from vgpu_api.process import tasks
from vgpu_operator.core.model.allocations import Allocation, VolumeChoice
from vgpu_operator.core.model.storage import Storage
from vgpu_operator.writing.writer import Writer

_PATIENCE_S = 600


class VolumeError(Exception):
    """The pod must be placed anew."""


class VolumeBinder:
    """Asks for the volumes that the planner chose, and waits until the claims are bound."""

    def __init__(self, writer: Writer, known: Storage, changed: asyncio.Event) -> None:
        self._kube = writer.kube
        self._permit = writer.permit
        self._known = known
        self._changed = changed

    async def bind(self, allocation: Allocation, still_wanted: Callable[[], bool]) -> None:
        try:
            async with asyncio.timeout(_PATIENCE_S):
                outdated = {
                    choice: await self._request(choice, allocation.node)
                    for choice in allocation.volume_choices
                }
                while not all(self._done(c, allocation.node, old) for c, old in outdated.items()):
                    if not still_wanted():
                        raise VolumeError("the pod no longer waits")
                    await tasks.race(self._changed.wait(), asyncio.sleep(1))
        except TimeoutError:
            raise VolumeError(f"its claims were not bound in {_PATIENCE_S} s") from None
        except KubeError as error:
            raise VolumeError(str(error)) from None

    async def _request(self, choice: VolumeChoice, node: str) -> str:
        """Returns the version of the claim that our write replaced, if there was one."""
        await self._permit()
        claim = self._claim(choice)
        if claim.bound or claim.metadata.annotations.get(storage.SELECTED_NODE):
            return ""
        if choice.volume:
            await self._reserve(choice.volume, claim)
            return ""
        version = claim.metadata.resource_version
        metadata = {"resourceVersion": version, "annotations": {storage.SELECTED_NODE: node}}
        path = paths.claim(claim.metadata.namespace, claim.metadata.name)
        await self._kube.patch(path, {"metadata": metadata})
        return version

    async def _reserve(self, name: str, claim: Claim) -> None:
        volume = self._known.volumes.get(name)
        if volume is None or volume.spec.claim_ref:
            return  # `_done` sees whether it is there, and whose it is.
        metadata = {
            "resourceVersion": volume.metadata.resource_version,
            "annotations": {storage.BOUND_BY_CONTROLLER: "yes"},
        }
        owner = {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "namespace": claim.metadata.namespace,
            "name": claim.metadata.name,
            "uid": claim.metadata.uid,
        }
        patch = {"metadata": metadata, "spec": {"claimRef": owner}}
        await self._kube.patch(f"{paths.VOLUMES}/{name}", patch)

    def _done(self, choice: VolumeChoice, node: str, outdated_version: str) -> bool:
        claim = self._claim(choice)
        if claim.bound:
            return claim.spec.volume_name in self._known.volumes
        if choice.volume:
            volume = self._known.volumes.get(choice.volume)
            owner = volume and volume.spec.claim_ref
            if not volume or (owner and f"{owner.namespace}/{owner.name}" != claim.key):
                raise VolumeError(
                    f"volume {choice.volume} is no longer there for claim {claim.key}"
                )
        elif (
            claim.metadata.resource_version != outdated_version
            and claim.metadata.annotations.get(storage.SELECTED_NODE) != node
        ):
            raise VolumeError(f"the provisioner cannot serve claim {claim.key} on {node}")
        return False

    def _claim(self, choice: VolumeChoice) -> Claim:
        if (claim := self._known.claims.get(choice.claim)) is None:
            raise VolumeError(f"claim {choice.claim} was deleted")
        return claim
