"""Decides what the container that the kubelet is admitting gets."""

import logging
from collections.abc import Callable, Collection, Iterator, Sequence

import msgspec

from vgpu_agent import view
from vgpu_agent.kubelet import last_line, slots
from vgpu_agent.kubelet.grants import Grant, Grants
from vgpu_agent.kubelet.identification import Candidate, Identifier, UnidentifiedError
from vgpu_agent.kubelet.pod_resources import KubeletSilentError, PodResources
from vgpu_agent.offer import Offer
from vgpu_agent.view import NodeView
from vgpu_api import names, slices
from vgpu_api.errors import InvalidError
from vgpu_api.pods import Pod
from vgpu_api.slices import Slice, Slices

log = logging.getLogger(__name__)


class RefusedError(Exception):
    """The kubelet shows the message in the pod's status or events."""


class Allocator:
    def __init__(
        self,
        node: NodeView,
        pod_resources: PodResources,
        grants: Grants,
        *,
        offer: Callable[[], Offer],
        library_for: Callable[[Sequence[Slice]], str],
    ) -> None:
        self._node = node
        self._pod_resources = pod_resources
        self._grants = grants
        self._offer = offer
        self._library_for = library_for
        self._identifier = Identifier(node, pod_resources, grants)

    async def prefer(
        self, available: Sequence[str], required: Sequence[str], size: int
    ) -> list[str]:
        """Only advice, and an error would fail the pod: `grant` is the one to refuse."""
        try:
            pod, container = await self._identifier.identify(size)
            gpus = [each.gpu for each in self.slices_of(pod).get(container, ())]
        except (UnidentifiedError, KubeletSilentError):
            gpus = []
        return slots.prefer(gpus, available, required, size)

    async def grant(self, ids: Collection[str]) -> Grant:
        try:
            candidate = await self._identifier.identify(len(ids), ids)
        except (UnidentifiedError, KubeletSilentError) as error:
            raise RefusedError(str(error)) from None
        earlier = self._grants.of(candidate.pod.metadata.uid, candidate.container)
        try:
            grant = msgspec.structs.replace(
                earlier or await self._first_grant(candidate), slots=frozenset(ids)
            )
        except InvalidError as error:
            self._identifier.refused(candidate)
            raise RefusedError(f"pod {candidate.pod.key} gets no slice: {error}") from None
        self._grants.add(grant)
        self._identifier.answered(candidate, again=bool(earlier or candidate.pod.status.start_time))
        fields = {"pod": grant.pod, "slices": {grant.container: grant.slices}}
        log.info(
            "gave %s %s", grant.pod, slices.describe({grant.container: grant.slices}), extra=fields
        )
        return grant

    async def confirm(self, ids: Collection[str]) -> list[Grant]:
        """Checks our answers for these slots against the kubelet's own record, and returns them."""
        try:
            listed = await self._pod_resources.list()
        except KubeletSilentError as error:
            raise RefusedError(str(error)) from None
        owners = {
            each.key for each in listed for held in each.slots.values() if held.intersection(ids)
        }
        grants = self._grants.with_slots(ids)
        theirs = [grant for grant in grants if grant.pod in owners or not owners]
        if grants and not theirs:
            raise RefusedError(
                f"the slice of {grants[-1].pod} went to {min(owners)}; recreate that pod"
            )
        return theirs

    def slices_of(self, pod: Pod) -> Slices:
        """What was handed over counts, whatever has been done to the annotation since."""
        return {**view.annotated_slices(pod), **self._grants.slices_of(pod.metadata.uid)}

    async def _first_grant(self, candidate: Candidate) -> Grant:
        try:
            return self._checked_grant(*candidate)
        except InvalidError:
            # A refusal is for good, so it must not rest on a stale view.
            await self._identifier.refresh_pods()
            pod = self._node.pods.items.get(candidate.pod.metadata.uid, candidate.pod)
            return self._checked_grant(pod, candidate.container)

    def _checked_grant(self, pod: Pod, container: str) -> Grant:
        ask, held = last_line.slices_for(pod, container)
        last_line.check_room(pod, self._admitted_besides(pod), self._offer().gpus)
        declined = pod.metadata.annotations.get(names.PRELOAD, "").strip().casefold() == "false"
        return Grant(
            uid=pod.metadata.uid,
            pod=pod.key,
            container=container,
            slots=frozenset(),
            slices=held,
            whole=ask.whole,
            library="" if ask.whole or declined else self._library_for(held),
        )

    def _admitted_besides(self, pod: Pod) -> Iterator[tuple[Pod, Slices]]:
        for other in self._node.live_pods:
            uid = other.metadata.uid
            if uid != pod.metadata.uid and (uid in self._grants.by_pod or other.status.start_time):
                yield other, self.slices_of(other)
