"""Keeps each VGPUNode's `status.usage`, which is what `kubectl get vgpunodes` prints."""

import asyncio
import collections
import json
from typing import Any

import msgspec

from vgpu_api.client import paths
from vgpu_api.k8s.quantity import format_mib
from vgpu_api.vgpunodes import VGPUNodeStatus
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.outbox import Lane, Outbox

_GATHER_S = 3
_QUIET_S = 0.25
_BUSY_LOOK_S = 0.05  # A short one spreads the writes, so that no bind meets a burst of them.


class VGPUNodeUsage:
    """Writes the summary of each node that has changed, for one term as leader."""

    def __init__(self, handlers: EventHandlers, outbox: Outbox, urgent: Outbox) -> None:
        """`urgent` does not give way to binds."""
        self._handlers = handlers
        self._outbox = outbox
        self._urgent = urgent

    async def run(self) -> None:
        """Health is written at once. While pods come and go, one write has seconds of changes."""
        due = collections.OrderedDict[str, float]()
        quiet_at = 0.0
        while True:
            now = asyncio.get_running_loop().time()
            for name in self._handlers.planner.take_changed_nodes():
                quiet_at = now + _QUIET_S
                due.setdefault(name, now + _GATHER_S)
                if self._shows_wrong_health(name):
                    self._put(self._urgent, name)
            while due and now >= min(quiet_at, due[first := next(iter(due))]):
                del due[first]
                self._put(self._outbox, first)
            await asyncio.sleep(_BUSY_LOOK_S if due else _QUIET_S)

    def _shows_wrong_health(self, name: str) -> bool:
        """A row that is still blank misleads nobody, unless something is wrong with the node."""
        if (vgpunode := self._handlers.vgpunodes.get(name)) is None:
            return False
        health = _health(self._handlers.planner.view.node(name), vgpunode.status)
        if not (shown := vgpunode.status.usage):
            return bool(health["reason"])
        return any(shown.get(column) != value for column, value in health.items())

    def _put(self, outbox: Outbox, name: str) -> None:
        async def write() -> None:
            if self._news(name):
                await outbox.permit()
                if usage := self._news(name):
                    patch = {"status": {"usage": usage}}
                    await outbox.kube.patch(f"{paths.VGPUNODES}/{name}/status", patch)

        outbox.put(Lane.USAGE, name, write)

    def _news(self, name: str) -> dict[str, Any] | None:
        if (vgpunode := self._handlers.vgpunodes.get(name)) is None:
            return None
        view = self._handlers.planner.view
        usage = summary(view.node(name).settled, vgpunode.status)
        # In a merge patch, null removes the field.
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
    gpus, loads = node_info.gpus, node_info.loads.values()
    booked_mib = sum(load.memory_mib for load in loads)
    largest_mib = 0 if node_info.unready else max(gpu.free_mib(node_info.load(gpu)) for gpu in gpus)
    return _health(node_info, status) | {
        "model": model_of(node_info, status),
        "memory": f"{format_mib(booked_mib)}/{format_mib(sum(gpu.memory_mib for gpu in gpus))}",
        "cores": f"{sum(load.cores for load in loads)}/{100 * len(gpus)}",
        "largest": f"{largest_mib}Mi",  # Exact, so that it can be asked for as it is written.
        "pods": sum(bool(allocation.slices) for allocation in node_info.allocations.values()),
    }


def _health(node_info: NodeInfo, status: VGPUNodeStatus) -> dict[str, Any]:
    gpus = node_info.gpus
    cordoned = {gpu.uuid for gpu in gpus if gpu.cordoned}
    cordons = [gpu.number for gpu in status.gpus if gpu.uuid in cordoned] if cordoned else []
    if unknown := node_info.inventory and node_info.inventory.unknown_cordons:
        cordons.append(f"{unknown[0]} (no such GPU)")
    return {
        "ready": str(not node_info.unready),
        "reason": reason_of(node_info, status),
        "gpus": f"{sum(gpu.healthy for gpu in gpus)}/{len(gpus)}",
        "cordoned": ",".join(cordons) or None,
    }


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
