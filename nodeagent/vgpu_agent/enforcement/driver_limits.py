"""NVML's per-cgroup memory limit, which a workload cannot lift."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Iterator, Sequence

import msgspec

from vgpu_agent.enforcement import cgroups
from vgpu_agent.gpus import nvml, threads
from vgpu_agent.gpus.nvml import NvmlError, api
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_agent.node.view import NodeView
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, Key
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.quantity import MIB
from vgpu_api.process import tasks
from vgpu_api.slices import Slice, are_instances

_FIRST_DRIVER = 615
_LOOK_EVERY_S = 0.02
_LOOK_FOR_S = 30
_LOOK_FOR_CLAIMS_EVERY_S = 0.2  # Their containers come unannounced, as after a long pull.
_PATIENCE_S = 20  # A pod's status still shows a container for a while after it has ended.


@dataclasses.dataclass
class _Start:
    """A container that is about to start, with the cgroups that its pod had before."""

    grant: Grant
    earlier: set[str]
    deadline: float


class DriverLimits:
    """Sets the driver's limit on each container's cgroup.

    The cgroup does not exist yet when the kubelet calls us, so we watch for it.
    """

    def __init__(self, sensor: Sensor, host: Host, node: NodeView, checkpoint: Checkpoint) -> None:
        self._changed = asyncio.Event()
        self._sensor = sensor
        self._host = host
        self._node = node
        self._checkpoint = checkpoint
        self._version = ""
        # The GPUs that have said that they cannot, and have taken no limit since.
        self._refusals: dict[str, str] = {}
        self._failure = ""  # A running container has been without its limit for a while.
        self._starting: dict[str, _Start] = {}
        self._limited: dict[str, Grant] = {}
        # These were limited before they ran, so NVIDIA's hook may since have changed the limit.
        self._limited_early: set[str] = set()
        self._failing_since: dict[str, float] = {}
        # The MiB that each shrinking container last used of its GPUs.
        self._used_mib: dict[Key, Sequence[int]] = {}

    def reconcile(self, version: str) -> None:
        self._changed.set()
        shrinking = {grant.key for grant in self._checkpoint.all() if grant.target}
        self._used_mib = {key: mib for key, mib in self._used_mib.items() if key in shrinking}
        if version != self._version or not self._node.profile.driver_limits:
            self._version, self._failure = version, ""
            self._refusals, self._limited = {}, {}

    @property
    def obstacle(self) -> str:
        return self._lacks or next(iter(self._refusals.values()), self._failure)

    @property
    def active(self) -> bool:
        return self._node.profile.driver_limits and not self.obstacle

    @property
    def _lacks(self) -> str:
        major = self._version.partition(".")[0]
        if not major.isdecimal() or int(major) < _FIRST_DRIVER:
            return f"they need driver {_FIRST_DRIVER}, and this is {self._version or 'unknown'}"
        return "" if cgroups.is_unified(self._host) else "they need cgroup v2"

    @property
    def _worth_trying(self) -> bool:
        """True also after a failure, since only a new try can show that the failure is over."""
        return self._node.profile.driver_limits and not self._lacks

    def follow(self, grant: Grant, used_mib: Sequence[int]) -> None:
        """Has a shrinking container's limits come down as far as this use allows."""
        self._used_mib[grant.key] = used_mib
        self._changed.set()

    def has_set(self, pod: Pod, grant: Grant) -> bool:
        """Whether the container has the limits that are wanted, or needs none."""
        users = {name for _, name in self._checkpoint.users([pod]).get(grant.key, ())}
        for status in pod.status.containers:
            if status.name in users and status.state.running:
                limited = self._limited.get(status.runtime_id)
                return limited.slices == grant.wanted if limited else not self.active
        return True

    def before_start(self, grants: list[Grant]) -> None:
        """The kubelet starts a pod's containers one by one, so the next new cgroup is this one's.

        With several grants for the same slots, the largest holds until the pod's status says more.
        """
        if grants and self._worth_trying:
            for shrinking in (each for each in grants if each.target):
                self.follow(shrinking, [0] * len(shrinking.slices))
            capped = map(self._capped, grants)
            grant = max(capped, key=lambda grant: sum(each.memory_mib for each in grant.slices))
            earlier = set(cgroups.of_containers(grant.uid, self._host))
            self._starting[grant.uid] = _Start(grant, earlier, time.monotonic() + _LOOK_FOR_S)
            self._changed.set()

    async def run(self) -> None:
        while True:
            pause_s = _LOOK_FOR_CLAIMS_EVERY_S if self._claiming() else None
            await tasks.wait_for(self._changed, _LOOK_EVERY_S if self._starting else pause_s)
            if self._starting or self._worth_trying:
                await self._limit_new()
                await self._limit_claiming()
                await self._limit_known()

    async def _limit_new(self) -> None:
        for uid, start in list(self._starting.items()):
            found = cgroups.of_containers(uid, self._host)
            new = found.keys() - start.earlier
            if (new or time.monotonic() > start.deadline) and self._starting.get(uid) is start:
                del self._starting[uid]
            if len(new) == 1:
                self._limited_early |= new
                await self._limit(new.pop(), found, start.grant)

    async def _limit_claiming(self) -> None:
        """Limits every new cgroup of such a pod. That does not harm a container without a GPU."""
        for grant in self._claiming():
            found = cgroups.of_containers(grant.uid, self._host)
            for container_id in found.keys() - self._limited.keys():
                self._limited_early.add(container_id)
                await self._limit(container_id, found, grant)

    def _claiming(self) -> list[Grant]:
        """The limits for each pod that has only a claim's slices, and a container yet to start."""
        if not (self._checkpoint.by_claim and self._worth_trying):
            return []
        awaited = []
        for pod in self._node.live_pods:
            grants = self._checkpoint.grants_of(pod)
            running = {each.name for each in pod.status.containers if each.state.running}
            waiting = {each.name for each in pod.spec.lasting_containers} - running
            if len(set(grants.values())) == 1 and waiting and not pod.metadata.deletion_timestamp:
                grant = next(iter(grants.values()))
                awaited += [self._in(pod, grant)] if grant.is_claim and not grant.whole else []
        return awaited

    async def _limit_known(self) -> None:
        live = self._node.pods.items
        self._limited = {key: grant for key, grant in self._limited.items() if grant.uid in live}
        self._limited_early &= self._limited.keys()
        now, failing, failure = time.monotonic(), {}, ""
        for container_id, grant in list(self._running()):
            if self._limited.get(container_id) != grant or container_id in self._limited_early:
                paths = cgroups.of_containers(grant.uid, self._host)
                if problem := await self._limit(container_id, paths, grant):
                    since = failing[container_id] = self._failing_since.get(container_id, now)
                    if now - since > _PATIENCE_S:
                        failure = problem
                else:
                    self._limited_early.discard(container_id)
        self._failing_since, self._failure = failing, failure

    def _running(self) -> Iterator[tuple[str, Grant]]:
        for pod in self._node.live_pods:
            grants = self._checkpoint.grants_of(pod)
            for status in pod.status.containers:
                grant = grants.get(status.name)
                if grant and status.state.running and not pod.metadata.deletion_timestamp:
                    yield status.runtime_id, self._in(pod, grant)

    def _in(self, pod: Pod, grant: Grant) -> Grant:
        """The grant with its present caps, and with the pod's UID, by which cgroups are found."""
        return msgspec.structs.replace(self._capped(grant), uid=pod.metadata.uid)

    def _capped(self, grant: Grant) -> Grant:
        used_mib = self._used_mib.get(grant.key)
        return msgspec.structs.replace(grant, slices=grant.caps_at(used_mib)) if used_mib else grant

    async def _limit(self, container_id: str, paths: dict[str, str], grant: Grant) -> str:
        """Returns what went wrong, if anything. The next change or poll tries again."""
        is_wanted = not grant.whole or container_id in self._limited or self._refusals
        if is_wanted and not are_instances(grant.slices):  # The driver has none for those.
            if container_id not in paths:
                # By UID, since the pods that wait for this node are told.
                return f"the cgroup of pod {grant.uid} cannot be found"
            for held in grant.slices:
                try:
                    await threads.start(functools.partial(self._set, paths[container_id], held))
                except NvmlError as error:
                    problem = f"setting one answered {nvml.name_of(error)}"
                    if error.value in nvml.UNAVAILABLE:
                        self._refusals[held.gpu] = problem
                    return problem
                self._refusals.pop(held.gpu, None)
        self._limited[container_id] = grant
        if grant.revision:  # Its resize may now be reported as done.
            self._node.changes.notify()
        return ""

    def _set(self, cgroup: str, held: Slice) -> None:
        library, handle = self._sensor.device(held.gpu)
        # A soft limit would leave a reservation in the parent cgroups when this one goes.
        limits = api.c_nvmlSetMemoryLimits_v1_t(cgroup.encode(), 0, held.memory_mib * MIB)
        library.nvmlDeviceSetMemoryLimits_v1(handle, limits)
