"""Follows the DRA drivers that publish this node's devices."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from vgpu_api import tasks
from vgpu_api.kube import Kube, KubeError
from vgpu_api.objects import Model, Object
from vgpu_api.watching import Mirror

_GROUP = "/apis/resource.k8s.io"
_DISCOVER_EVERY_S = 600  # An upgrade of Kubernetes can bring the API, or another version of it.
_RETRY_S = 60


class _Spec(Model, frozen=True):
    driver: str = ""


class _ResourceSlice(Object, frozen=True):
    spec: _Spec = _Spec()


class DraDrivers:
    def __init__(self, kube: Kube, node: str, notify: Callable[[], object]) -> None:
        self._kube = kube
        self._node = node
        self._notify = notify
        self._mirror: Mirror[_ResourceSlice] | None = None

    @property
    def names(self) -> set[str]:
        return {each.spec.driver for each in self._mirror.items.values()} if self._mirror else set()

    async def load(self) -> None:
        """Where the API is absent or closed to us, the agent works on without it."""
        with contextlib.suppress(KubeError):
            mirror = None
            if group := await self._kube.find(_GROUP, dict[str, Any]):
                path = f"{_GROUP}/{group['preferredVersion']['version']}/resourceslices"
                fields = f"spec.nodeName={self._node}"
                mirror = Mirror(
                    self._kube, path, _ResourceSlice, fields=fields, notify=self._notify
                )
                await mirror.load()
            self._mirror = mirror

    async def run(self) -> None:
        """After a first `load`."""
        while True:
            if self._mirror:
                await tasks.race(self._mirror.run(), asyncio.sleep(_DISCOVER_EVERY_S))
            else:
                await asyncio.sleep(_RETRY_S)
            await self.load()
