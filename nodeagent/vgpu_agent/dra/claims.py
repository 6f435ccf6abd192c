"""Prepares and unprepares claims for the kubelet, and keeps their CDI specs in between."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import Sequence
from typing import NamedTuple

from vgpu_agent.dra import specs
from vgpu_agent.dra.specs import ClaimSpecs
from vgpu_agent.host import CDI_FOLDER
from vgpu_agent.node.events import EventRecorder
from vgpu_agent.node.view import NodeView
from vgpu_agent.options import Options
from vgpu_agent.preparation import Preparer
from vgpu_agent.slices import injection
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, claim_keys, joined
from vgpu_api import claims, resizes, slices
from vgpu_api.claims import Assignment
from vgpu_api.client import failures, paths
from vgpu_api.client.events import Event, Subject
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import DeviceId, ResourceClaim
from vgpu_api.slices import Slice

log = logging.getLogger(__name__)

# The kubelet gives a call 45 s, but tries again only after a minute or more.
_PATIENCE_S = 40
_WAIT_FOR_ROOM_S = 30
_LOOK_FOR_ROOM_EVERY_S = 0.2
# A kubelet that has lost its records never unprepares. One that has them does so within a minute.
_ABANDONED_AFTER_S = 600
_NO_REQUEST = "*"  # No container can name it, so only those that use the whole claim get it.


class Device(NamedTuple):
    """One GPU of a request, with the CDI names that the request's containers get for it."""

    request: str
    id: DeviceId
    cdi_names: tuple[str, ...]


class Claims:
    """The prepared claims of this node. The checkpoint has a grant for each of their requests."""

    def __init__(
        self,
        kube: Kube,
        node: NodeView,
        checkpoint: Checkpoint,
        preparer: Preparer,
        events: EventRecorder,
        options: Options,
    ) -> None:
        self._kube = kube
        self._node = node
        self._checkpoint = checkpoint
        self._preparer = preparer
        self._events = events
        self._options = options
        self._specs = ClaimSpecs(options.host)
        self._unused_since: dict[str, float] = {}

    @property
    def obstacle(self) -> str:
        """Why a claim's containers would not get their GPUs."""
        if why := injection.why_no_cdi(self._options.cdi, self._node.runtime, self._options.host):
            return why
        if not self._specs.are_writable:
            return f"the agent cannot write {CDI_FOLDER}; upgrade the chart too"
        return ""

    async def prepare(self, namespace: str, name: str, uid: str) -> list[Device]:
        """Raises InvalidError, KubeError or OSError, after which the kubelet tries again."""
        if obstacle := self.obstacle:
            raise InvalidError(f"this node takes no claims: {obstacle}")
        try:
            async with asyncio.timeout(_PATIENCE_S):
                assignment = await self._assignment_of(namespace, name, uid)
                grants = await self._grant(f"{namespace}/{name}", assignment)
        except TimeoutError:
            raise InvalidError("the API server does not answer the agent") from None
        devices = self._write(grants)
        held = {grant.name: grant.slices for grant in grants}
        fields = {"claim": grants[0].holder, "slices": held}
        log.info("gave claim %s %s", grants[0].holder, slices.describe(held), extra=fields)
        return devices

    def unprepare(self, uid: str) -> None:
        self._specs.remove(uid)
        self._checkpoint.release(uid)
        self._node.changes.notify()

    async def run(self) -> None:
        async for _ in self._node.changes.follow(at_least_every_s=self._options.poll_s):
            if self._checkpoint.by_claim:
                await self._keep_specs(time.monotonic())

    async def _keep_specs(self, now: float) -> None:
        """Removes a claim's spec with its last pod, and restores it if the allocation agrees.

        The kubelet starts a prepared claim's next pod without a call to us. After a forced
        deletion, the claim may have been allocated anew for that pod, and only a missing spec
        keeps it from the old slices.
        """
        before, self._unused_since = self._unused_since, {}
        for key, requests in list(self._checkpoint.by_claim.items()):
            uid = next(iter(requests.values())).uid
            # The next change or poll tries again, and a call of the kubelet reports it.
            with contextlib.suppress(InvalidError, KubeError, OSError):
                if not self._pods_of(key):
                    self._unused_since[uid] = before.get(uid, now)
                    self._specs.remove(uid)
                    if now - self._unused_since[uid] > _ABANDONED_AFTER_S:
                        self.unprepare(uid)
                elif not self._specs.has(uid):
                    await self._restore(key, uid)

    async def _restore(self, key: str, uid: str) -> None:
        namespace, name = key.split("/")
        try:
            async with asyncio.timeout(_PATIENCE_S):
                assignment = await self._assignment_of(namespace, name, uid)
        except InvalidError:  # The pods mean a new claim of this name, or it has been freed.
            self.unprepare(uid)
            return
        if grants := self._earlier(key, assignment):
            self._write(grants)
        elif key in self._checkpoint.by_claim:
            message = (
                f"claim {name} has got other slices, but the kubelet keeps those of a pod that was "
                "deleted by force; recreate this pod"
            )
            for pod in self._pods_of(key):
                self._events.record_rarely(Event(Subject.of("Pod", pod), "StaleClaim", message))
            self.unprepare(uid)  # The operator may give its earlier slices to others.

    def _pods_of(self, key: str) -> list[Pod]:
        return [pod for pod in self._node.live_pods if key in claim_keys(pod).values()]

    async def _assignment_of(self, namespace: str, name: str, uid: str) -> Assignment:
        path = paths.resource_claim(namespace, name)
        claim = await failures.retry(functools.partial(self._kube.find, path, ResourceClaim))
        if claim is None or claim.metadata.uid != uid:
            raise InvalidError("it has been deleted; recreate the pod")
        if (assignment := claims.assignment_of(claim)) is None:
            raise InvalidError(f"it has no GPU of {claims.DRIVER}; recreate the pod")
        return assignment

    async def _grant(self, key: str, assignment: Assignment) -> list[Grant]:
        """Lists the pods again, and waits for those that are leaving, before it refuses."""
        with contextlib.suppress(InvalidError):
            return self._grant_now(key, assignment)
        await self._node.pods.relist().wait()
        deadline = time.monotonic() + _WAIT_FOR_ROOM_S
        while time.monotonic() < deadline and self._is_a_pod_leaving():
            with contextlib.suppress(InvalidError):
                return self._grant_now(key, assignment)
            await asyncio.sleep(_LOOK_FOR_ROOM_EVERY_S)
        return self._grant_now(key, assignment)

    def _is_a_pod_leaving(self) -> bool:
        leaving = (pod for pod in self._node.live_pods if pod.metadata.deletion_timestamp)
        return any(map(self._checkpoint.grants_of, leaving))

    def _earlier(self, key: str, assignment: Assignment) -> list[Grant]:
        """The claim's grants from before, as after a reboot, if they match this allocation."""
        grants = self._checkpoint.by_claim.get(key, {})
        is_resized = any(resizes.record_of(pod).revision for pod in self._pods_of(key))

        def agrees(grant: Grant, allocated: Sequence[Slice]) -> bool:
            if is_resized:
                return resizes.differ_only_in_memory(grant.slices, allocated)
            return grant.slices == allocated and not grant.revision  # An earlier pod's resize.

        is_same = grants.keys() == assignment.requests.keys() and all(
            grant.uid == assignment.uid and agrees(grant, assignment.requests[request])
            for request, grant in grants.items()
        )
        return list(grants.values()) if is_same else []

    def _grant_now(self, key: str, assignment: Assignment) -> list[Grant]:
        if earlier := self._earlier(key, assignment):
            return earlier
        for uid in {grant.uid for grant in self._checkpoint.by_claim.get(key, {}).values()}:
            self.unprepare(uid)
        if not (pods := self._pods_of(key)):
            raise InvalidError("no pod on this node uses it")
        grants = self._preparer.check_claim(key, assignment, pods)
        for grant in grants:
            self._preparer.prepare(grant)
        return grants

    def _write(self, grants: Sequence[Grant]) -> list[Device]:
        """Writes the claim's CDI spec, and returns the devices for the kubelet."""
        for grant in grants:
            self._preparer.check_handover(grant)
        if len(grants) > 1 and all(grant.whole for grant in grants):
            grants = [*grants, joined(grants)]  # It comes last, so its variables win.
        edits = {grant.name: self._preparer.edits_for(grant) for grant in grants}
        self._specs.write(grants[0].uid, edits)
        devices = []
        for grant in grants:
            cdi_names = *edits[grant.name].cdi_devices, specs.name_of(*grant.key)
            for at, held in enumerate(grant.slices):
                gpu = claims.device_of(self._node.name, held.gpu)
                devices.append(Device(grant.name or _NO_REQUEST, gpu, () if at else cdi_names))
        return devices
