"""Keeps the node's VGPUNode, and the totals on its Node, as the agent wants them."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

import msgspec

from vgpu_agent.kubelet.handover import RUNTIME_NOT_READY
from vgpu_agent.view import NodeView
from vgpu_api import events, names, paths, quantity, requests, tasks
from vgpu_api.kube import Kube, KubeError
from vgpu_api.objects import Condition, Node
from vgpu_api.requests import Amounts
from vgpu_api.tasks import Changes
from vgpu_api.vgpunodes import AgentStatus, VGPUNode

log = logging.getLogger(__name__)

_NODE_CONDITION = "VGPUProblem"
_BETWEEN_WRITES_S = 0.2


class Publisher:
    """Compares with what the watches show, so it also repairs what others undo."""

    def __init__(
        self,
        kube: Kube,
        node: NodeView,
        *,
        status: Callable[[], AgentStatus],
        totals: Callable[[], Amounts],
    ) -> None:
        self.problem: str | None = "the VGPUNode is not published yet"
        self._kube = kube
        self._node = node
        self._status = status
        self._totals = totals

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
            wrote = [await self._publish_vgpunode(node), await self._publish_on_node(node)]
        except KubeError as error:
            if error.status not in (404, 409):  # Those mean that our view is about to change.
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
            owner = {"apiVersion": "v1", "kind": "Node", "name": node.key, "uid": node.metadata.uid}
            body = _vgpunode(node, ownerReferences=[owner])
            await self._kube.apply(path, body, "vgpu-agent")
        status = self._status()
        if outdated := not _says(seen, status):
            body = _vgpunode(node) | {"status": msgspec.to_builtins(status)}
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

    def _complain(self, problem: str) -> None:
        if problem != self.problem:
            log.warning("%s", problem)
        self.problem = problem


def _vgpunode(node: Node, **metadata: object) -> dict[str, Any]:
    return {
        "apiVersion": names.API_VERSION,
        "kind": "VGPUNode",
        "metadata": {"name": node.key, **metadata},
    }


def _says(vgpunode: VGPUNode | None, status: AgentStatus) -> bool:
    return vgpunode is not None and all(
        getattr(vgpunode.status, field) == getattr(status, field)
        for field in AgentStatus.__struct_fields__
    )


def _node_condition(status: AgentStatus) -> Condition:
    """For those who watch Nodes: the problems that keep all new slices away."""
    for each in status.conditions:
        if each.type in ("NVMLUnavailable", "Conflict", RUNTIME_NOT_READY):
            return Condition(_NODE_CONDITION, "True", each.type, each.message)
    return Condition(_NODE_CONDITION, "False", "AsExpected", "")
