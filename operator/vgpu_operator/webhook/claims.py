"""Admits the claims and templates that ask for our GPUs, and the pods that name them."""

import asyncio
import contextlib
import functools
from collections.abc import Callable, Mapping

import msgspec

from vgpu_api import claims, names
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Body, Model
from vgpu_api.k8s.pods import Pod, PodClaim
from vgpu_api.k8s.resource_claims import (
    DeviceClaim,
    DeviceClass,
    ResourceClaim,
    ResourceClaimTemplate,
)
from vgpu_operator.parsing import claim_specs, limits
from vgpu_operator.parsing.claim_specs import Classes
from vgpu_operator.webhook import claim_defaulting, reviews
from vgpu_operator.webhook.reviews import Reviewer, Step

# Helm makes a template after the Deployment that names it, and so does a file in that order.
_LOOKS_FOR_A_CONTROLLER = 8
_LOOK_EVERY_S = 0.25


class _Request(Model, frozen=True):
    """What the API server asks about."""

    namespace: str
    object: Pod


class _Review(Model, frozen=True):
    """An AdmissionReview of a pod."""

    request: _Request


class ClaimReviewer:
    """Reads a pod's claims from the API server, since they may be only a moment older than it."""

    steps = ("claims", "pod-claims")

    def __init__(self, kube: Kube, reviewer: Reviewer, schedulers: frozenset[str]) -> None:
        self._kube = kube
        self._reviewer = reviewer
        self._schedulers = schedulers

    async def prepare(self, step: str, review: bytes) -> Callable[[], bytes]:
        """Returns the work that is left. Raises ValueError where `review` is no AdmissionReview."""
        if step == "claims":
            of_claim = Step(claim_defaulting.admit, is_pod=False)
            return functools.partial(reviews.answer, of_claim, review)
        request = msgspec.json.decode(review, type=_Review).request
        pod, classes = request.object, {}
        entries = pod.spec.resource_claims[: limits.MOST_CLAIMS]
        looks = _LOOKS_FOR_A_CONTROLLER if pod.metadata.owner_references else 1
        found = await asyncio.gather(*(self._read(request.namespace, e, looks) for e in entries))
        specs = {e.name: spec for e, spec in zip(entries, found, strict=True) if spec is not None}
        if any(map(claim_specs.is_ours, specs.values())):
            with contextlib.suppress(KubeError):
                path = f"{paths.DEVICE_CLASSES}/{claims.DEVICE_CLASS}"
                classes[claims.DEVICE_CLASS] = await self._kube.get(path, DeviceClass)
        admit = functools.partial(self._admit_pod, pod, specs, classes)
        return functools.partial(reviews.answer, Step(admit), review)

    async def _read(self, namespace: str, entry: PodClaim, looks: int) -> DeviceClaim | None:
        for look in range(looks):
            await asyncio.sleep(_LOOK_EVERY_S if look else 0)
            with contextlib.suppress(KubeError):
                if name := entry.resource_claim_name:
                    path = paths.resource_claim(namespace, name)
                    return (await self._kube.get(path, ResourceClaim)).spec.devices
                path = paths.claim_template(namespace, entry.resource_claim_template_name)
                return (await self._kube.get(path, ResourceClaimTemplate)).spec.spec.devices
        return None

    def _admit_pod(
        self, pod: Pod, specs: Mapping[str, DeviceClaim], classes: Classes, body: Body
    ) -> list[str]:
        if claimed := claim_specs.claimed_by(pod, specs, classes):
            return self._reviewer.admit(body, claimed)
        if pod.spec.scheduler_name in self._schedulers:
            return []
        return [
            f"{each.resource_claim_name or each.resource_claim_template_name} could not be read; "
            f"if it asks for {claims.DEVICE_CLASS}, create it before the pod, or give the pod "
            f"schedulerName: {names.SCHEDULER}"
            for each in pod.spec.resource_claims
            if each.name not in specs
        ]
