"""Decides what the container that the kubelet is admitting gets."""

import logging
from collections.abc import Collection, Sequence

import msgspec

from vgpu_agent.deviceplugin.identification import Identifier, UnidentifiedError
from vgpu_agent.deviceplugin.pod_resources import KubeletSilentError, PodResources
from vgpu_agent.node import slots
from vgpu_agent.node.view import NodeView
from vgpu_agent.preparation import Preparer
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, PodContainer
from vgpu_agent.slices.container_edits import ContainerEdits
from vgpu_api import slices
from vgpu_api.errors import InvalidError

log = logging.getLogger(__name__)


class RefusedError(Exception):
    """A call that we refuse. The kubelet shows the message in the pod's status or events."""


class Allocator:
    """Answers the kubelet's calls about slots, for the container that each is meant for."""

    def __init__(
        self,
        node: NodeView,
        pod_resources: PodResources,
        checkpoint: Checkpoint,
        preparer: Preparer,
    ) -> None:
        self._node = node
        self._pod_resources = pod_resources
        self._checkpoint = checkpoint
        self._preparer = preparer
        self._identifier = Identifier(node, pod_resources, checkpoint)

    async def prefer(
        self, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        """Chooses slots on the container's GPUs. It never fails: `allocate` gives the reason."""
        try:
            pod, container = await self._identifier.identify(size)
            gpus = [each.gpu for each in self._checkpoint.slices_of(pod).get(container, ())]
        except (UnidentifiedError, KubeletSilentError):
            gpus = []
        return slots.prefer(gpus, available, required, size)

    async def allocate(self, ids: Collection[str]) -> ContainerEdits:
        try:
            candidate = await self._identifier.identify(len(ids), ids)
        except (UnidentifiedError, KubeletSilentError) as error:
            raise RefusedError(str(error)) from None
        earlier = self._checkpoint.of(candidate.pod.metadata.uid, candidate.container)
        try:
            grant = msgspec.structs.replace(
                earlier or await self._first_grant(candidate), slots=frozenset(ids)
            )
        except InvalidError as error:
            self._identifier.refused(candidate)
            raise RefusedError(f"pod {candidate.pod.key} gets no slice: {error}") from None
        edits = self._preparer.prepare(grant)
        self._identifier.answered(candidate, again=bool(earlier or candidate.pod.status.start_time))
        fields = {"pod": grant.holder, "slices": {grant.name: grant.slices}}
        log.info(
            "gave %s %s", grant.holder, slices.describe({grant.name: grant.slices}), extra=fields
        )
        return edits

    async def before_start(self, ids: Collection[str]) -> None:
        """Checks our answers for these slots against the kubelet's own record."""
        try:
            listed = await self._pod_resources.list()
        except KubeletSilentError as error:
            raise RefusedError(str(error)) from None
        owners = {
            each.key for each in listed for held in each.slots.values() if held.intersection(ids)
        }
        grants = self._checkpoint.with_slots(ids)
        theirs = [grant for grant in grants if grant.holder in owners or not owners]
        if grants and not theirs:
            meant, owner = grants[-1].holder, min(owners)
            if meant.partition("/")[0] != owner.partition("/")[0]:  # The owner's author reads this.
                log.warning("the slice of %s went to %s", meant, owner)
                meant = "another namespace's pod"
            raise RefusedError(f"the slice of {meant} went to {owner}; recreate that pod")
        try:
            self._preparer.before_start(theirs)
        except InvalidError as error:
            raise RefusedError(str(error)) from None

    async def _first_grant(self, candidate: PodContainer) -> Grant:
        try:
            return self._preparer.check(*candidate)
        except InvalidError:
            # A refusal is for good, so it must not rest on a stale view.
            await self._identifier.refresh_pods()
            pod = self._node.pods.items.get(candidate.pod.metadata.uid, candidate.pod)
            return self._preparer.check(pod, candidate.container)
