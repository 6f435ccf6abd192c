"""Refuses another scheduler's Binding to a barred node. The API server asks about no other node."""

from collections.abc import Container

import msgspec

from vgpu_api.k8s.objects import Model, Object
from vgpu_operator.webhook import reviews


class _Request(Model, frozen=True):
    """What the API server asks about."""

    uid: str
    object: Object


class _Review(Model, frozen=True):
    """An AdmissionReview of a Binding."""

    request: _Request


class BindingReviewer:
    """Needs nothing that only the leader knows, so a standby answers alike."""

    steps = ("bar",)

    def __init__(self, ours: Container[str]) -> None:
        """`ours` has the UIDs of our own pending pods."""
        self._ours = ours

    def answer(self, step: str, review: bytes) -> bytes:
        """Raises ValueError where `review` is no AdmissionReview."""
        request = msgspec.json.decode(review, type=_Review).request
        if request.object.metadata.uid in self._ours:
            return reviews.encoded(request.uid, {"allowed": True})
        message = "a pod of scheduler vgpu has its turn on this node; this one is tried again"
        return reviews.encoded(request.uid, reviews.refusal(403, message))
