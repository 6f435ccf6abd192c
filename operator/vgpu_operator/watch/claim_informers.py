"""The watches of Dynamic Resource Allocation, which a cluster may lack."""

import asyncio
import functools
from typing import Any

from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import OptionalWatch
from vgpu_api.k8s.resource_claims import DeviceClass, DeviceTaintRule, ResourceClaim, ResourceSlice
from vgpu_api.process import tasks
from vgpu_operator.watch.resource_claims import ResourceClaims

_VERSIONS_OF_RULES = ("v1", "v1beta2", "v1alpha3")
_PATIENCE_S = 2
_SETTLING_S = 0.2


class ClaimInformers:
    """Always watches the claims. It watches what allocating needs once a pod of ours has one."""

    def __init__(self, kube: Kube, known: ResourceClaims) -> None:
        self._known = known
        self._has_read = asyncio.Event()
        known.knows_devices = False
        watch, offers = functools.partial(OptionalWatch, kube), known.offers
        self.claims = watch(
            paths.RESOURCE_CLAIMS,
            ResourceClaim,
            on_change=known.claim_seen,
            on_gone=known.claim_gone,
        )
        self._later: list[OptionalWatch[Any]] = [
            watch(
                paths.DEVICE_CLASSES,
                DeviceClass,
                on_change=known.class_seen,
                on_gone=known.class_gone,
            ),
            watch(
                paths.RESOURCE_SLICES,
                ResourceSlice,
                on_change=offers.slice_seen,
                on_gone=offers.slice_gone,
            ),
            *(self._watch_of_rules(kube, version) for version in _VERSIONS_OF_RULES),
        ]

    async def load(self) -> None:
        """Reads them once, for a command that only looks."""
        await asyncio.gather(*(watch.load() for watch in self._later))
        self._open()

    async def run(self) -> None:
        self._known.patience_s, self._known.settling_s = _PATIENCE_S, _SETTLING_S
        await self._known.are_used.wait()
        await tasks.race(self._open_once_read(), *(watch.run() for watch in self._later))

    async def synced(self) -> None:
        if self._known.are_used.is_set():
            await self._has_read.wait()

    async def _open_once_read(self) -> None:
        for watch in self.claims, *self._later:
            await watch.synced.wait()
        self._open()
        await asyncio.Future()

    def _open(self) -> None:
        self._known.knows_devices = True
        self._known.parse_all_again()
        self._has_read.set()

    def _watch_of_rules(self, kube: Kube, version: str) -> OptionalWatch[DeviceTaintRule]:
        set_rule = functools.partial(self._known.offers.set_rule, version)
        return OptionalWatch(
            kube,
            f"/apis/resource.k8s.io/{version}/devicetaintrules",
            DeviceTaintRule,
            on_change=lambda rule: set_rule(rule.key, rule),
            on_gone=lambda name: set_rule(name, None),
        )
