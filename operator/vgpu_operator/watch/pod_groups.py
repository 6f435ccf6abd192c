"""Follows one kind of PodGroup, which the API server may not serve, or only later."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import Store
from vgpu_api.k8s.policies import ForeignObject
from vgpu_api.process import tasks
from vgpu_operator.parsing.conventions import GroupKind

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 5


class PodGroups:
    """All the objects of one kind."""

    def __init__(self, kube: Kube, kind: GroupKind, notify: Callable[[], object]) -> None:
        self.kind = kind
        self.items: dict[str, ForeignObject] = {}
        self.synced = asyncio.Event()
        self.base = ""
        """The path of the version that is served. Empty where there is none."""
        self.neighbours: set[str] = set()
        """The other resources of its API group."""
        self._kube = kube
        self._notify = notify

    async def load(self) -> None:
        if base := await self._discover():
            await self._mirror(base).load()

    async def run(self) -> None:
        while True:
            if base := await self._until_changed():
                mirror = self._mirror(base)
                mirror.synced = self.synced
                await tasks.race(mirror.run(), self._until_changed())
            self.base = ""
            self.items.clear()
            self._notify()

    async def _until_changed(self) -> str:
        while True:
            try:
                if (base := await self._discover()) != self.base:
                    return base
                if not base:
                    self.synced.set()
            except KubeError as error:
                log.debug("cannot look for %s: %s", self.kind.api_group, error)
            await asyncio.sleep(_LOOK_EVERY_S)

    async def _discover(self) -> str:
        group = await self._kube.find(f"/apis/{self.kind.api_group}", dict[str, Any])
        for version in (group or {}).get("versions", ()):
            base = f"/apis/{version['groupVersion']}"
            listed = await self._kube.find(base, dict[str, Any]) or {}
            self.neighbours = {resource["name"] for resource in listed.get("resources", ())}
            if self.kind.plural in self.neighbours:
                return base
        return ""

    def _mirror(self, base: str) -> Store[ForeignObject]:
        self.base = base
        path = f"{base}/{self.kind.plural}"
        return Store(self._kube, path, ForeignObject, into=self.items, notify=self._notify)
