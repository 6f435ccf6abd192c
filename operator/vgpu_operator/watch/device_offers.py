"""Tells the planner which devices each node has, from ResourceSlices and DeviceTaintRules."""

import collections
from collections.abc import Callable, Collection, Iterable, Iterator

from vgpu_api import claims
from vgpu_api.k8s.resource_claims import (
    Device,
    DeviceId,
    DeviceTaintRule,
    ResourceSlice,
    ResourceSliceSpec,
)
from vgpu_operator.core.model.devices import NO_OFFERS, NOT_LOCAL, Offer, Offers
from vgpu_operator.core.planner import Planner

_Pool = tuple[str, str]
"""A driver, and its name for a pool."""


class DeviceOffers:
    """Keeps the slices by pool, and works out a node's offers anew when a pool there changes."""

    def __init__(self, planner: Planner, is_adrift: Callable[[DeviceId], bool]) -> None:
        """`is_adrift` says whether a claim that names no one node has the device."""
        self._planner = planner
        self._is_adrift = is_adrift
        self._pool_of: dict[str, _Pool] = {}
        self._slices: dict[_Pool, dict[str, ResourceSliceSpec]] = {}
        self._pools_on: dict[str, set[_Pool]] = {}
        self._rules: dict[tuple[str, str], DeviceTaintRule] = {}
        self._offers: dict[str, Offers] = {}

    def slice_seen(self, source: ResourceSlice) -> None:
        if source.spec.driver != claims.DRIVER:
            self._set_slice(source.key, source.spec)

    def slice_gone(self, name: str) -> None:
        self._set_slice(name, None)

    def set_rule(self, version: str, name: str, rule: DeviceTaintRule | None) -> None:
        if rule is None:
            self._rules.pop((version, name), None)
        else:
            self._rules[version, name] = rule
        self._update(list(self._pools_on))

    def devices_changed(self, devices: Iterable[DeviceId]) -> None:
        self._update(self._nodes_of({(each.driver, each.pool) for each in devices}))

    def _set_slice(self, name: str, spec: ResourceSliceSpec | None) -> None:
        pools = set(filter(None, [self._pool_of.get(name)]))
        nodes = self._nodes_of(pools)
        if before := self._pool_of.pop(name, None):
            del self._slices[before][name]
            if not self._slices[before]:
                del self._slices[before]
        if spec:
            pools.add(pool := (spec.driver, spec.pool.name))
            self._pool_of[name] = pool
            self._slices.setdefault(pool, {})[name] = spec
            self._pools_on.setdefault(spec.node_name, set()).add(pool)
        self._update(nodes | self._nodes_of(pools))

    def _nodes_of(self, pools: Iterable[_Pool]) -> set[str]:
        return {spec.node_name for pool in pools for spec in self._slices.get(pool, {}).values()}

    def _update(self, nodes: Collection[str]) -> None:
        for node in nodes:
            pools = sorted(p for p in self._pools_on.pop(node, ()) if node in self._nodes_of([p]))
            found = [offer for pool in pools for offer in self._offers_of(pool, node)]
            offers = Offers(found, is_complete=all(map(self._is_complete, pools)))
            before = self._offers.pop(node, NO_OFFERS)
            is_same = (found, offers.is_complete) == (list(before.all), before.is_complete)
            if pools:
                self._pools_on[node], self._offers[node] = set(pools), offers
            if not is_same:
                self._planner.set_offers(node, offers if pools else None)

    def _newest(self, pool: _Pool) -> list[ResourceSliceSpec]:
        specs = [spec for _, spec in sorted(self._slices[pool].items())]
        generation = max(spec.pool.generation for spec in specs)
        return [spec for spec in specs if spec.pool.generation == generation]

    def _is_complete(self, pool: _Pool) -> bool:
        newest = self._newest(pool)
        return len(newest) == newest[0].pool.resource_slice_count

    def _offers_of(self, pool: _Pool, node: str) -> Iterator[Offer]:
        newest, of_pool = self._newest(pool), ""
        names = collections.Counter(device.name for spec in newest for device in spec.devices)
        if not self._is_complete(pool):
            of_pool = "is in a pool that lacks some of its ResourceSlices"
        elif len(names) < names.total():
            of_pool = "is in a pool that lists a device twice"
        elif node == NOT_LOCAL:
            of_pool = "is in a ResourceSlice without a nodeName"
        for spec in newest:
            for device in spec.devices if spec.node_name == node else ():
                name = DeviceId(*pool, device.name)
                yield Offer(name, device, of_pool or self._obstacle_to(name, device))

    def _obstacle_to(self, name: DeviceId, device: Device) -> str:
        obstacles = {
            "has consumesCounters": device.consumes_counters,
            "has bindingConditions": device.binding_conditions,
            "has allowMultipleAllocations": device.allow_multiple_allocations,
            "has taints": any(each.repels for each in device.taints),
            "a DeviceTaintRule selects": any(rule.taints(name) for rule in self._rules.values()),
            "a claim has": self._is_adrift(name),
        }
        return next(filter(obstacles.get, obstacles), "")
