"""What the API server says about this node."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from vgpu_agent import profile
from vgpu_agent.dra_drivers import DraDrivers
from vgpu_agent.profile import Profile, VGPUProfile
from vgpu_api import paths, slices, tasks
from vgpu_api.errors import InvalidError
from vgpu_api.kube import Kube
from vgpu_api.objects import Node
from vgpu_api.pods import Pod
from vgpu_api.slices import Slices
from vgpu_api.vgpunodes import VGPUNode
from vgpu_api.watching import BY_UID, Mirror


class NodeView:
    def __init__(self, kube: Kube, name: str, notify: Callable[[], object]) -> None:
        self.name = name
        mirror = functools.partial(Mirror, kube, notify=notify)
        self.pods: Mirror[Pod] = mirror(paths.PODS, Pod, fields=f"spec.nodeName={name}", key=BY_UID)
        self._nodes: Mirror[Node] = mirror(paths.NODES, Node, fields=f"metadata.name={name}")
        self._vgpunodes: Mirror[VGPUNode] = mirror(
            paths.VGPUNODES, VGPUNode, fields=f"metadata.name={name}"
        )
        self._profiles: Mirror[VGPUProfile] = mirror(paths.VGPUPROFILES, VGPUProfile)
        self._all: list[Mirror[Any]] = [self.pods, self._nodes, self._vgpunodes, self._profiles]
        self.dra_drivers = DraDrivers(kube, name, notify)
        self._labels: dict[str, str] = {}

    async def run(self) -> None:
        await self.dra_drivers.load()
        await tasks.race(self.dra_drivers.run(), *(mirror.run() for mirror in self._all))

    async def sync(self) -> None:
        for mirror in self._all:
            await mirror.synced.wait()

    @property
    def node(self) -> Node | None:
        return self._nodes.items.get(self.name)

    @property
    def runtime(self) -> str:
        """The container runtime and its version, as in containerd://2.1.4."""
        return self.node.status.node_info.container_runtime_version if self.node else ""

    @property
    def vgpunode(self) -> VGPUNode | None:
        return self._vgpunodes.items.get(self.name)

    @property
    def profile(self) -> Profile:
        """While the Node is being recreated, its last labels still count."""
        if node := self.node:
            self._labels = node.metadata.labels
        return profile.merge(self._profiles.items.values(), self._labels)

    @property
    def live_pods(self) -> list[Pod]:
        return [pod for pod in self.pods.items.values() if not pod.finished]


def annotated_slices(pod: Pod) -> Slices:
    """Empty where the annotation is missing or invalid."""
    with contextlib.suppress(InvalidError):
        return slices.of_pod(pod)
    return {}
