"""Refuses to allocate a device that another claim has, which Kubernetes itself would allow."""

from collections.abc import Callable

import msgspec

from vgpu_api.k8s.objects import Model
from vgpu_api.k8s.resource_claims import DeviceId, ResourceClaim
from vgpu_operator.parsing import pod_claims
from vgpu_operator.webhook import reviews


class _Request(Model, frozen=True):
    """What the API server asks about."""

    uid: str
    object: ResourceClaim


class _Review(Model, frozen=True):
    """An AdmissionReview of a claim's new allocation."""

    request: _Request


class DeviceReviewer:
    """Stops a scheduler that chose a device before it heard that we had taken it."""

    steps = ("devices",)

    def __init__(self, is_contested: Callable[[str, DeviceId], bool]) -> None:
        self._is_contested = is_contested

    def answer(self, step: str, review: bytes) -> bytes:
        """Raises ValueError where `review` is no AdmissionReview."""
        request = msgspec.json.decode(review, type=_Review).request
        for device in pod_claims.devices_of(request.object):
            if not device.share_id and self._is_contested(request.object.key, device.id):
                message = f"device {device.device} has just gone to another claim; choose again"
                return reviews.encoded(request.uid, reviews.refusal(403, message))
        return reviews.encoded(request.uid, {"allowed": True})
