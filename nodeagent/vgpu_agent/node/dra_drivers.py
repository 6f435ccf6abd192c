"""Follows the DRA drivers that publish this node's devices."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import Store
from vgpu_api.k8s.objects import Model, Object
from vgpu_api.process import tasks

_GROUP = "/apis/resource.k8s.io"
_DISCOVER_EVERY_S = 600  # An upgrade of Kubernetes can bring the API, or another version of it.
_RETRY_S = 60


class _Spec(Model, frozen=True):
    """The part of a ResourceSlice's spec that we read."""

    driver: str = ""


class _ResourceSlice(Object, frozen=True):
    """Devices that a DRA driver publishes."""

    spec: _Spec = _Spec()


class DraDrivers:
    """A watch of this node's ResourceSlices, in whichever version the cluster has."""

    def __init__(self, kube: Kube, node: str, notify: Callable[[], object]) -> None:
        self._kube = kube
        self._node = node
        self._notify = notify
        self._store: Store[_ResourceSlice] | None = None
        self.has_v1 = False
        """Whether the cluster has the version in which we read claims."""

    @property
    def names(self) -> set[str]:
        return {each.spec.driver for each in self._store.items.values()} if self._store else set()

    async def load(self) -> None:
        """Where the API is absent or closed to us, the agent works on without it."""
        with contextlib.suppress(KubeError):
            store = None
            if group := await self._kube.find(_GROUP, dict[str, Any]):
                self.has_v1 = any(each["version"] == "v1" for each in group["versions"])
                path = f"{_GROUP}/{group['preferredVersion']['version']}/resourceslices"
                fields = f"spec.nodeName={self._node}"
                store = Store(self._kube, path, _ResourceSlice, fields=fields, notify=self._notify)
                await store.load()
            self._store = store

    async def run(self) -> None:
        """Call `load` first."""
        while True:
            if self._store:
                await tasks.race(self._store.run(), asyncio.sleep(_DISCOVER_EVERY_S))
            else:
                await asyncio.sleep(_RETRY_S)
            await self.load()
