"""NVML's per-cgroup memory limit, which a workload cannot lift."""

import asyncio
import dataclasses
import functools
import time
from collections.abc import Iterator

from vgpu_agent import nvml, threads
from vgpu_agent.enforcement import cgroups
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_agent.kubelet.grants import Grant, Grants
from vgpu_agent.nvml import NvmlError, api
from vgpu_agent.view import NodeView
from vgpu_api import tasks
from vgpu_api.quantity import MIB

_FIRST_DRIVER = 615
_LOOK_EVERY_S = 0.02
_LOOK_FOR_S = 30
_PATIENCE_S = 20  # A pod's status still shows a container for a while after it has ended.


@dataclasses.dataclass
class _Start:
    grant: Grant
    earlier: set[str]
    deadline: float


class DriverLimits:
    """A container's cgroup does not exist yet when the kubelet calls us, so we watch for it."""

    def __init__(self, sensor: Sensor, host: Host, node: NodeView, grants: Grants) -> None:
        self.wanted = asyncio.Event()
        self._sensor = sensor
        self._host = host
        self._node = node
        self._grants = grants
        self._version = ""
        self._failure = ""
        self._starting: dict[str, _Start] = {}
        self._limited: dict[str, Grant] = {}
        # Limited before they ran. NVIDIA's hook may since have set what their variables asked for.
        self._limited_early: set[str] = set()
        self._failing_since: dict[str, float] = {}

    def driver_is(self, version: str) -> None:
        if version != self._version:
            self._version, self._failure, self._limited = version, "", {}

    @property
    def obstacle(self) -> str:
        major = self._version.partition(".")[0]
        if not major.isdecimal() or int(major) < _FIRST_DRIVER:
            return f"they need driver {_FIRST_DRIVER}, and this is {self._version or 'unknown'}"
        if not cgroups.is_unified(self._host):
            return "they need cgroup v2"
        return self._failure

    @property
    def active(self) -> bool:
        return self._node.profile.driver_limits and not self.obstacle

    def before_start(self, grants: list[Grant]) -> None:
        """The kubelet starts a pod's containers one by one, so the next new cgroup is this one's.

        With several grants for the same slots, the largest holds until the pod's status says more.
        """
        if grants and self.active:
            grant = max(grants, key=lambda grant: sum(each.memory_mib for each in grant.slices))
            earlier = set(cgroups.of_containers(grant.uid, self._host))
            self._starting[grant.uid] = _Start(grant, earlier, time.monotonic() + _LOOK_FOR_S)
            self.wanted.set()

    async def run(self) -> None:
        while True:
            await tasks.wait_for(self.wanted, _LOOK_EVERY_S if self._starting else None)
            if self._starting or self.active:
                await self._limit_new()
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

    async def _limit_known(self) -> None:
        live = self._grants.by_pod
        self._limited = {key: grant for key, grant in self._limited.items() if grant.uid in live}
        self._limited_early &= self._limited.keys()
        now, failing = time.monotonic(), {}
        for container_id, grant in list(self._running()):
            if self._limited.get(container_id) != grant or container_id in self._limited_early:
                paths = cgroups.of_containers(grant.uid, self._host)
                if problem := await self._limit(container_id, paths, grant):
                    since = failing[container_id] = self._failing_since.get(container_id, now)
                    if now - since > _PATIENCE_S:
                        self._failure = problem
                else:
                    self._limited_early.discard(container_id)
        self._failing_since = failing

    def _running(self) -> Iterator[tuple[str, Grant]]:
        for pod in self._node.live_pods:
            for status in pod.status.containers:
                grant = self._grants.of(pod.metadata.uid, status.name)
                if grant and status.state.running and not pod.metadata.deletion_timestamp:
                    yield status.runtime_id, grant

    async def _limit(self, container_id: str, paths: dict[str, str], grant: Grant) -> str:
        """Returns what went wrong, if anything. The next change or poll tries again."""
        if not grant.whole or container_id in self._limited:
            if container_id not in paths:
                return f"the cgroup of pod {grant.pod} cannot be found"
            try:
                await threads.start(functools.partial(self._set, paths[container_id], grant))
            except NvmlError as error:
                problem = f"setting one answered {nvml.name_of(error)}"
                if error.value in nvml.UNAVAILABLE:
                    self._failure = problem
                return problem
        self._limited[container_id] = grant
        return ""

    def _set(self, cgroup: str, grant: Grant) -> None:
        for held in grant.slices:
            library, handle = self._sensor.device(held.gpu)
            # A soft limit would leave a reservation in the parent cgroups when this one goes.
            limits = api.c_nvmlSetMemoryLimits_v1_t(cgroup.encode(), 0, held.memory_mib * MIB)
            library.nvmlDeviceSetMemoryLimits_v1(handle, limits)
