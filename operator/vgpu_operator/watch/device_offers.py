"""Tells the planner which devices each node has, from ResourceSlices and DeviceTaintRules."""

import collections
import itertools
from collections.abc import Callable, Collection, Iterable

from vgpu_api import claims
from vgpu_api.k8s.resource_claims import (
    Device,
    DeviceId,
    DeviceTaintRule,
    ResourceSlice,
    ResourceSliceSpec,
)
from vgpu_operator.core.model.devices import NOT_LOCAL, Offer, Offers
from vgpu_operator.core.planner import Planner

_Pool = tuple[str, str]
"""A driver, and its name for a pool."""

_IS_NOT_LOCAL = "is in a ResourceSlice without a nodeName"


class DeviceOffers:
    """Keeps the slices by pool, and works out the offers of only that pool which has changed."""

    def __init__(self, planner: Planner, is_adrift: Callable[[DeviceId], bool]) -> None:
        """`is_adrift` says whether a claim that names no one node has the device."""
        self._planner = planner
        self._is_adrift = is_adrift
        self._pool_of: dict[str, _Pool] = {}
        self._slices: dict[_Pool, dict[str, ResourceSliceSpec]] = {}
        self._rules: dict[tuple[str, str], DeviceTaintRule] = {}
        self._nodes_of: dict[_Pool, Collection[str]] = {}
        self._parts: dict[str, dict[_Pool, Offers]] = {}
        """By node, what each pool offers there."""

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
        self._update(self._slices)

    def devices_changed(self, devices: Iterable[DeviceId]) -> None:
        self._update({(each.driver, each.pool) for each in devices})

    def _set_slice(self, name: str, spec: ResourceSliceSpec | None) -> None:
        changed = set()
        if pool := self._pool_of.pop(name, None):
            changed.add(pool)
            del self._slices[pool][name]
            if not self._slices[pool]:
                del self._slices[pool]
        if spec:
            changed.add(pool := (spec.driver, spec.pool.name))
            self._pool_of[name] = pool
            self._slices.setdefault(pool, {})[name] = spec
        self._update(changed)

    def _update(self, pools: Iterable[_Pool]) -> None:
        for pool in pools:
            by_node = self._offers_of(pool)
            for node in {*self._nodes_of.pop(pool, ()), *by_node}:
                self._set_part(node, pool, by_node.get(node))
            if by_node:
                self._nodes_of[pool] = by_node.keys()

    def _set_part(self, node: str, pool: _Pool, part: Offers | None) -> None:
        parts = self._parts.setdefault(node, {})
        before = parts.pop(pool, None)
        if part:
            parts[pool] = part
        if not parts:
            del self._parts[node]
        if before and part and (before.all, before.is_complete) == (part.all, part.is_complete):
            return
        found = itertools.chain.from_iterable(parts[each].all for each in sorted(parts))
        offers = Offers(list(found), is_complete=all(each.is_complete for each in parts.values()))
        self._planner.set_offers(node, offers if parts else None)

    def _offers_of(self, pool: _Pool) -> dict[str, Offers]:
        """By node. Only the slices of the pool's newest generation offer anything."""
        if not (specs := [spec for _, spec in sorted(self._slices.get(pool, {}).items())]):
            return {}
        generation = max(spec.pool.generation for spec in specs)
        newest = [spec for spec in specs if spec.pool.generation == generation]
        is_complete, flaw = len(newest) == newest[0].pool.resource_slice_count, ""
        names = collections.Counter(device.name for spec in newest for device in spec.devices)
        if not is_complete:
            flaw = "is in a pool that lacks some of its ResourceSlices"
        elif len(names) < names.total():
            flaw = "is in a pool that lists a device twice"
        by_node: dict[str, list[Offer]] = {spec.node_name: [] for spec in specs}
        for spec in newest:
            obstacle = flaw or (_IS_NOT_LOCAL if spec.node_name == NOT_LOCAL else "")
            for device in spec.devices:
                name = DeviceId(*pool, device.name)
                offer = Offer(name, device, obstacle or self._obstacle_to(name, device))
                by_node[spec.node_name].append(offer)
        return {node: Offers(found, is_complete=is_complete) for node, found in by_node.items()}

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
