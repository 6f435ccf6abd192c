"""Keeps the node's VGPUNode, and the totals on its Node, as the agent wants them."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from vgpu_agent.node.view import NodeView
from vgpu_api import names
from vgpu_api.client import events, paths
from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import quantity, requests
from vgpu_api.k8s.objects import Condition, Node
from vgpu_api.k8s.requests import Amounts
from vgpu_api.process import tasks
from vgpu_api.process.tasks import Changes
from vgpu_api.vgpunodes import RUNTIME_NOT_READY, AgentStatus, VGPUNode

log = logging.getLogger(__name__)

_NODE_CONDITION = "VGPUProblem"
_BETWEEN_WRITES_S = 0.2


class Publisher:
    """Writes whatever differs from what the watches show, so it also repairs what others undo."""

    def __init__(
        self,
        kube: Kube,
        node: NodeView,
        *,
        status: Callable[[], AgentStatus],
        totals: Callable[[], Amounts],
        leftovers: Callable[[Node], list[str]],
    ) -> None:
        self.problem: str | None = "the VGPUNode is not published yet"
        self._kube = kube
        self._node = node
        self._status = status
        self._totals = totals
        self._leftovers = leftovers

    async def run(self, changes: Changes) -> None:
        async for _ in changes.follow():
            pauses = tasks.backoff()
            while not await self._publish():
                await asyncio.sleep(next(pauses))

    async def _publish(self) -> bool:
        """Returns False where it must be tried again."""
        if (node := self._node.node) is None:
            self._complain(f"there is no Node named {self._node.name}; check --node-name")
            return True
        try:
            wrote = [
                await self._publish_vgpunode(node),
                await self._publish_on_node(node) or await self._remove_leftovers(node),
            ]
        except KubeError as error:
            if not error.is_outdated:
                self._complain(f"cannot publish this node's GPUs: {error}")
            return False
        self.problem = None
        if any(wrote):
            await asyncio.sleep(_BETWEEN_WRITES_S)
        return True

    async def _publish_vgpunode(self, node: Node) -> bool:
        path, seen = f"{paths.VGPUNODES}/{node.key}", self._node.vgpunode
        owners = [owner.uid for owner in seen.metadata.owner_references] if seen else []
        if orphaned := node.metadata.uid not in owners:
            await self._kube.apply(path, owned_by(node, "VGPUNode"), "vgpu-agent")
        status = self._status()
        if outdated := not _has_status(seen, status):
            body = _named_after(node, "VGPUNode") | {"status": msgspec.to_builtins(status)}
            await self._kube.apply(f"{path}/status", body, "vgpu-agent")
        return orphaned or outdated

    async def _publish_on_node(self, node: Node) -> bool:
        patch: dict[str, Any] = {}
        totals = self._totals()
        sides = node.status.capacity, node.status.allocatable
        if not all(totals.items() <= requests.amounts(side).items() for side in sides):
            quantities = {name: quantity.format_exact(amount) for name, amount in totals.items()}
            patch = {"capacity": quantities, "allocatable": quantities}
        seen = next((each for each in node.status.conditions if each.type == _NODE_CONDITION), None)
        condition = _node_condition(self._status())
        if condition != seen and (seen or condition.status == "True"):
            fields = msgspec.structs.asdict(condition)
            patch["conditions"] = [fields | {"lastTransitionTime": events.now()}]
        if patch:
            path = f"{paths.NODES}/{node.key}/status"
            await self._kube.patch(path, {"status": patch}, "strategic-merge")
        return bool(patch)

    async def _remove_leftovers(self, node: Node) -> bool:
        """In a conflict they stay, as the sign that another plugin's pod may hold a GPU."""
        in_conflict = any(each.type == "Conflict" for each in self._status().conditions)
        if in_conflict or not (removed := dict.fromkeys(self._leftovers(node))):
            return False
        patch = {
            "metadata": {"resourceVersion": node.metadata.resource_version},  # They are still zero.
            "status": {"capacity": removed, "allocatable": removed},
        }
        await self._kube.patch(f"{paths.NODES}/{node.key}/status", patch)
        log.info("removed %s from the Node, as no plugin offers that any more", ", ".join(removed))
        return True

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem


def owned_by(node: Node, kind: str) -> dict[str, Any]:
    """An object of ours that has the Node's name, and is deleted with it."""
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.key, "uid": node.metadata.uid}
    return _named_after(node, kind, ownerReferences=[owner])


def _named_after(node: Node, kind: str, **metadata: object) -> dict[str, Any]:
    metadata = {"name": node.key, **metadata}
    return {"apiVersion": names.API_VERSION, "kind": kind, "metadata": metadata}


def _has_status(vgpunode: VGPUNode | None, status: AgentStatus) -> bool:
    return vgpunode is not None and all(
        getattr(vgpunode.status, field) == getattr(status, field)
        for field in AgentStatus.__struct_fields__
    )


def _node_condition(status: AgentStatus) -> Condition:
    """Tells those who watch only Nodes of a problem that keeps all new slices away."""
    for each in status.conditions:
        if each.type in ("NVMLUnavailable", "Conflict", RUNTIME_NOT_READY):
            return Condition(_NODE_CONDITION, "True", each.type, each.message)
    return Condition(_NODE_CONDITION, "False", "AsExpected", "")
