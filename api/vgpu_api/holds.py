"""The `vgpu.io/hold` annotation: one pod's part of a plan that waits for other pods to leave."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Literal

import msgspec

from vgpu_api import names
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import Slices


class HoldRecord(msgspec.Struct, frozen=True, kw_only=True):
    """The content of the annotation: the slices held for a pod, and the pods that must leave."""

    v: Literal[1] = 1
    uid: str
    plan: str
    members: int
    node: str
    containers: Slices
    victims: Sequence[str]
    idle: Mapping[str, str] = {}  # For each idle victim with a controller, its lineage's digest.


def of_pod(pod: Pod) -> HoldRecord | None:
    """Returns the pod's hold, if it has a valid one.

    A pod's author can write its annotations but not its status, so the two must agree.
    """
    with contextlib.suppress(KeyError, msgspec.DecodeError, RecursionError):
        record = msgspec.json.decode(pod.metadata.annotations[names.HOLD], type=HoldRecord)
        if (record.uid, record.node) == (pod.metadata.uid, pod.status.nominated_node_name):
            return record
    return None
