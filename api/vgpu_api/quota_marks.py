"""The annotation `vgpu.io/quota-order` of a ResourceQuota, which says whom the webhook refuses."""

import contextlib
from collections.abc import Sequence

import msgspec

from vgpu_api import names
from vgpu_api.k8s.policies import ResourceQuota


class QuotaMark(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """Says that a gang goes first for some keys of the quota, or stands back from them."""

    gang: str
    declared_as: str  # Its name as far as one of its pods tells it, without the pod's owners.
    declared_size: int = 0  # Likewise. A pod that declares another size is judged afresh.
    goes_first: bool
    keys: dict[str, int]  # The least that a pod must use of a key to be refused.
    controllers: tuple[str, ...] = ()
    """By UID, the gang's own if it stands back, and those that must wait if it goes first."""
    why: str = ""


def encode(marks: Sequence[QuotaMark]) -> str | None:
    return msgspec.json.encode(marks).decode() if marks else None


def of_quota(quota: ResourceQuota) -> list[QuotaMark]:
    with contextlib.suppress(KeyError, ValueError, RecursionError):
        text = quota.metadata.annotations[names.QUOTA_ORDER]
        return msgspec.json.decode(text, type=list[QuotaMark])
    return []
