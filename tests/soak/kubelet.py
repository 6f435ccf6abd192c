"""The stand-in kubelet, made to report as late and as much as a real one does."""

import asyncio
import itertools
import uuid

from tests.soak.records import AGENTS
from tests.support.builders import container, pod
from vgpu_api.client import paths
from vgpu_cli.local.kubelet import Kubelet

_RELIST_S = 1  # How often a kubelet looks at its containers.
_RELISTS_PER_NODE_STATUS = 10


def agent_pod(node):
    labels = {"app.kubernetes.io/name": "vgpu", "app.kubernetes.io/component": "agent"}
    spec = {"nodeName": node, "schedulerName": "default-scheduler"}
    spec["priorityClassName"] = "system-node-critical"
    body = pod(f"agent-{node}", container("agent"), labels=labels, spec=spec)
    body["metadata"]["namespace"] = AGENTS
    return body


class ReportingKubelet(Kubelet):
    """One boot of a kubelet. It reports the agent's pod within a second, and the Node in ten."""

    def __init__(self, kube, node, on_admission):
        super().__init__(kube, node.name, node.folder, on_admission, node.host_root)
        self._machine = node
        self._boot_id = str(uuid.uuid4())

    @property
    def has_admitted_the_agent(self):
        return any(each.pod.metadata.namespace == AGENTS for each in self.devices.pods.values())

    async def _keep_capacity(self):
        node_status = agent_status = None
        for relist in itertools.count():
            is_due = self._machine.is_prompt or relist % _RELISTS_PER_NODE_STATUS == 0
            if is_due and node_status != (node_status := self._node_status()):
                await self._patch_status(f"{paths.NODES}/{self._node}", node_status)
            if agent_status != (agent_status := await self._agent_status()):
                await self._patch_status(paths.pod(AGENTS, f"agent-{self._node}"), agent_status)
            await asyncio.sleep(_RELIST_S)

    def _next_to_admit(self):
        pod = super()._next_to_admit()
        self._machine.end_processes()
        return pod

    def _is_due(self, pod):
        """After a reboot, it also fails pods that had been running."""
        outcome = self._outcomes.get(pod.metadata.uid, {}).get("status", {})
        return super()._is_due(pod) or (outcome.get("phase") == "Failed" and not pod.finished)

    def _node_status(self):
        health = self.devices.devices.values()
        return {
            "capacity": {"vgpu.io/gpu": str(len(health))},
            "allocatable": {"vgpu.io/gpu": str(sum(health))},
            "nodeInfo": {"bootID": self._boot_id},
        }

    async def _agent_status(self):
        is_ready = await self._machine.agent_is_ready()
        state = (
            {"running": {}} if self._machine.agent_process else {"terminated": {"exitCode": 137}}
        )
        return {
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [{"name": "agent", "ready": is_ready, "state": state}],
        }

    async def _patch_status(self, path, status):
        await self._write("PATCH", f"{path}/status", {"status": status})
