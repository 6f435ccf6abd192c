"""Keeps each VGPUNode's `status.usage`, which is what `kubectl get vgpunodes` prints."""

import asyncio
import functools
import itertools
import json
from typing import Any

import msgspec

from vgpu_api.client import paths
from vgpu_api.k8s.quantity import format_mib
from vgpu_api.vgpunodes import VGPUNodeStatus
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.outbox import Lane, Outbox

_EVERY_S = 1
_PACE_S = 0.2


class VGPUNodeUsage:
    """Writes the summary of each node that has changed, for one term as leader."""

    def __init__(self, handlers: EventHandlers, outbox: Outbox) -> None:
        self._handlers = handlers
        self._outbox = outbox

    async def run(self) -> None:
        """While pods come and go, it writes one node at a time, so as not to hold up binds."""
        due: dict[str, None] = {}
        while True:
            changed = self._handlers.planner.take_changed_nodes()
            due |= dict.fromkeys(changed)
            for name in list(itertools.islice(due, 1 if changed else None)):
                del due[name]
                self._outbox.put(Lane.USAGE, name, functools.partial(self._write, name))
            await asyncio.sleep(_PACE_S if due else _EVERY_S)

    async def _write(self, name: str) -> None:
        if self._news(name):
            await self._outbox.permit()
            if usage := self._news(name):
                patch = {"status": {"usage": usage}}
                await self._outbox.kube.patch(f"{paths.VGPUNODES}/{name}/status", patch)

    def _news(self, name: str) -> dict[str, Any] | None:
        if (vgpunode := self._handlers.vgpunodes.get(name)) is None:
            return None
        view = self._handlers.planner.view
        usage = summary(view.node(name).settled, vgpunode.status)
        # In a merge patch, null removes the field.
        usage.setdefault("cordoned", None)
        usage["fences"] = _as_json(view.fences_on(name) or None)
        usage["idleAfterSeconds"] = view.idle_after_on(name) or None
        stored: dict[str, Any] = dict.fromkeys(usage) | vgpunode.status.usage
        # Only the moves that differ are named, so that this cannot undo a record on its way.
        before, moves = stored.pop("moves", {}), _as_json(view.moves_to(name))
        if differing := [uid for uid in {*before, *moves} if before.get(uid) != moves.get(uid)]:
            return usage | {"moves": {uid: moves.get(uid) for uid in differing}}
        return None if usage == stored else usage


def _as_json(value: object) -> Any:
    return json.loads(msgspec.json.encode(value))


def summary(node_info: NodeInfo, status: VGPUNodeStatus) -> dict[str, Any]:
    gpus, loads, unready = node_info.gpus, node_info.loads.values(), node_info.unready
    booked_mib = sum(load.memory_mib for load in loads)
    largest_mib = 0 if unready else max(gpu.free_mib(node_info.load(gpu)) for gpu in gpus)
    cordoned = {gpu.uuid for gpu in gpus if gpu.cordoned}
    cordons = [gpu.number for gpu in status.gpus if gpu.uuid in cordoned]
    if unknown := node_info.inventory and node_info.inventory.unknown_cordons:
        cordons.append(f"{unknown[0]} (no such GPU)")
    return {
        "ready": str(not unready),
        "reason": reason_of(node_info, status),
        "model": model_of(node_info, status),
        "gpus": f"{sum(gpu.healthy for gpu in gpus)}/{len(gpus)}",
        "memory": f"{format_mib(booked_mib)}/{format_mib(sum(gpu.memory_mib for gpu in gpus))}",
        "cores": f"{sum(load.cores for load in loads)}/{100 * len(gpus)}",
        "largest": f"{largest_mib}Mi",  # Exact, so that it can be asked for as it is written.
        "pods": sum(bool(allocation.slices) for allocation in node_info.allocations.values()),
    } | ({"cordoned": ",".join(cordons)} if cordons else {})


def reason_of(node_info: NodeInfo, status: VGPUNodeStatus) -> str:
    """Why the node is not ready, and whatever else is wrong with it."""
    reasons = [node_info.unready, *(each.message for each in status.conditions)]
    reasons += [f"GPU {gpu.number}: {gpu.reason}" for gpu in status.gpus if gpu.reason]
    if unknown := node_info.inventory and node_info.inventory.unknown_cordons:
        reasons.append(f"spec.cordonedGPUs has {unknown[0]}, which names no GPU here")
    return "; ".join(filter(None, reasons))


def model_of(node_info: NodeInfo, status: VGPUNodeStatus) -> str:
    model = ", ".join({gpu.model: None for gpu in node_info.gpus})
    return f"{model} (simulated)" if status.simulated else model
