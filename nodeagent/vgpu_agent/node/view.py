"""What the API server says about this node."""

import functools
from typing import Any

from vgpu_agent.node import profile
from vgpu_agent.node.dra_drivers import DraDrivers
from vgpu_agent.node.profile import Profile, VGPUProfile
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import BY_UID, Store
from vgpu_api.k8s.objects import Node
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks
from vgpu_api.process.tasks import Changes
from vgpu_api.vgpunodes import VGPUNode


class NodeView:
    """The watches of this node's objects and pods."""

    def __init__(self, kube: Kube, name: str) -> None:
        self.name = name
        self.changes = Changes()
        """Notified of whatever can change what the node advertises."""
        notify = self.changes.notify
        store = functools.partial(Store, kube, notify=notify)
        self.pods: Store[Pod] = store(paths.PODS, Pod, fields=f"spec.nodeName={name}", key=BY_UID)
        self._nodes: Store[Node] = store(paths.NODES, Node, fields=f"metadata.name={name}")
        self._vgpunodes: Store[VGPUNode] = store(
            paths.VGPUNODES, VGPUNode, fields=f"metadata.name={name}"
        )
        self._profiles: Store[VGPUProfile] = store(paths.VGPUPROFILES, VGPUProfile)
        self._all: list[Store[Any]] = [self.pods, self._nodes, self._vgpunodes, self._profiles]
        self.dra_drivers = DraDrivers(kube, name, notify)
        self._labels: dict[str, str] = {}

    async def run(self) -> None:
        await self.dra_drivers.load()
        await tasks.race(self.dra_drivers.run(), *(store.run() for store in self._all))

    async def sync(self) -> None:
        for store in self._all:
            await store.synced.wait()

    @property
    def node(self) -> Node | None:
        return self._nodes.items.get(self.name)

    @property
    def runtime(self) -> str:
        """The container runtime and its version, as in containerd://2.1.4."""
        return self.node.status.node_info.container_runtime_version if self.node else ""

    @property
    def boot_id(self) -> str:
        """As the kubelet reports it, since a container may see another ID than the host's."""
        return self.node.status.node_info.boot_id if self.node else ""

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
