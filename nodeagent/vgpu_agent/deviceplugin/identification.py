"""Works out which container the kubelet is admitting. Its calls do not say.

The kubelet admits one pod at a time, already lists that pod, and calls once for each container
that asks for GPUs, init containers first. So the container is the next one without an answer, in
the one listed pod that has such a container.
"""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import Collection

from vgpu_agent.deviceplugin.pod_resources import ListedPod, PodResources
from vgpu_agent.node.view import NodeView
from vgpu_agent.slices.checkpoint import Checkpoint, PodContainer
from vgpu_api import names, text
from vgpu_api.k8s import quantity
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks

log = logging.getLogger(__name__)

# The whole node's admission waits with us, so we wait only where that can change the answer.
_WAIT_FOR_ANY_S = 1
_WAIT_FOR_ONE_S = 10
_WAIT_FOR_API_S = 30


class UnidentifiedError(Exception):
    """No container, or more than one, fits the kubelet's call."""


class Identifier:
    """Finds the container of a call, from the kubelet's list and our own checkpoint."""

    def __init__(self, view: NodeView, pod_resources: PodResources, checkpoint: Checkpoint) -> None:
        self._view = view
        self._pod_resources = pod_resources
        self._checkpoint = checkpoint
        self._refused: set[str] = set()
        self._readmitted: dict[str, set[str]] = {}

    async def identify(self, count: int, slots: Collection[str] = ()) -> PodContainer:
        """Finds the container that asks for `count` GPUs. `slots` are the call's IDs, if any."""
        began, pauses = time.monotonic(), tasks.backoff(0.05, 1)
        fresh = False
        while True:
            listed = await self._pod_resources.list()
            new, forgotten = self._candidates(listed, count)
            known = {pod.key for pod in self._view.pods.items.values()}
            # An unknown pod that has slots was deleted, and the kubelet has not caught up.
            if len(new) == 1 and (fresh or all(each.slots or each.key in known for each in listed)):
                return new[0]
            if fresh:
                found = new or self._repeats(forgotten, slots, listed)
                if len(found) == 1:
                    return found[0]
                if time.monotonic() - began > (_WAIT_FOR_ONE_S if found else _WAIT_FOR_ANY_S):
                    raise UnidentifiedError(_describe(found))
                await asyncio.sleep(next(pauses))
            await self.refresh_pods()
            fresh = True

    async def refresh_pods(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_FOR_API_S):
                await self._view.pods.relist().wait()

    def answered(self, candidate: PodContainer, *, again: bool) -> None:
        uid = candidate.pod.metadata.uid
        if again:
            self._readmitted.setdefault(uid, set()).add(candidate.container)
        if candidate.container == list(_counts_of(candidate.pod))[-1]:
            self._readmitted.pop(uid, None)

    def refused(self, candidate: PodContainer) -> None:
        """Rules the pod out: the kubelet may list it for a while, but never asks for it again."""
        self._refused &= self._view.pods.items.keys()
        self._refused.add(candidate.pod.metadata.uid)

    def _candidates(
        self, listed: list[ListedPod], count: int
    ) -> tuple[list[PodContainer], list[PodContainer]]:
        """Returns the containers that we never answered, and those that the kubelet forgot."""
        served: dict[str, set[str]] = {}
        for entry in listed:  # A pod that is going away can share its name with the new one.
            served[entry.key] = served.get(entry.key, set(entry.slots)) & entry.slots.keys()
        entries = collections.Counter(entry.key for entry in listed)
        new, forgotten = [], []
        for pod in self._view.live_pods:
            uid = pod.metadata.uid
            if pod.key not in served or uid in self._refused:
                continue
            counts = _counts_of(pod, after=served[pod.key])
            unanswered = [name for name in counts if not self._checkpoint.of(uid, name)]
            if unanswered and not pod.status.start_time:
                if entries[pod.key] == 1:  # A kubelet that restarted mid-pod repeats its last call.
                    lasting = {container.name for container in pod.spec.lasting_containers}
                    unanswered = [name for name in counts if name in unanswered or name in lasting]
                new += [PodContainer(pod, name) for name in unanswered[:1] if counts[name] == count]
            elif any(container.name in counts for container in pod.spec.lasting_containers):
                left = [name for name in counts if name not in self._readmitted.get(uid, ())]
                forgotten += [PodContainer(pod, name) for name in left[:1] if counts[name] == count]
        return new, forgotten

    def _repeats(
        self, forgotten: list[PodContainer], slots: Collection[str], listed: list[ListedPod]
    ) -> list[PodContainer]:
        """The containers for which the kubelet may be repeating a call that we have answered."""
        if len(forgotten) == 1:
            return forgotten
        # A pod that the kubelet no longer lists has ended, and its slots may go to another.
        pods, keys = self._view.pods.items, {entry.key for entry in listed}
        same_slots = [
            PodContainer(pods[grant.uid], grant.name)
            for grant in self._checkpoint.with_slots(slots)
            if grant.holder in keys and grant.uid in pods and not pods[grant.uid].finished
        ]
        return same_slots[-1:] or forgotten


def _counts_of(pod: Pod, after: Collection[str] = ()) -> dict[str, int]:
    """How many GPUs each container asks for, in order. Starts after the last of `after`."""
    counts: dict[str, int] = {}
    for container in pod.spec.all_containers:
        if container.name in after:
            counts.clear()
        elif count := quantity.parse(container.resources.limits.get(names.GPU, 0)):
            counts[container.name] = count
    return counts


def _describe(candidates: list[PodContainer]) -> str:
    if not candidates:
        return "no pod on this node is waiting for a slice; it may have been deleted"
    # The kubelet puts the message on one of them, and the others may be another tenant's.
    log.warning("a call may be for any of %s", text.some([each.pod.key for each in candidates]))
    pods = text.count(len(candidates), "pod")
    return f"cannot tell which of {pods} this call is for, and will not guess; recreate the pod"
