"""Tells from an agent's pod that it is down, seconds before the Node's allocatable does."""

import asyncio
from collections.abc import Callable

from vgpu_api.k8s.pods import Pod

_LABELS = {"app.kubernetes.io/name": "vgpu", "app.kubernetes.io/component": "agent"}
_USUAL_NAMESPACE = "vgpu-system"
# By then the kubelet has reported that the slots are gone, unless another agent has come.
_REMEMBER_S = 30


class AgentPods:
    """The pods of the agent's DaemonSet. A node that has none is judged without them."""

    def __init__(self, on_change: Callable[[str], object]) -> None:
        """`on_change` gets the name of a node whose agent may have come up or gone down."""
        self.namespaces = {_USUAL_NAMESPACE}
        """Only these count, so that no tenant can close a node with a label."""
        self._on_change = on_change
        self._node_of: dict[str, str] = {}
        self._is_up: dict[str, dict[str, bool]] = {}  # By node and then by pod UID.

    def is_down_on(self, node: str) -> bool:
        return node in self._is_up and not any(self._is_up[node].values())

    def seen(self, pod: Pod) -> None:
        metadata, node = pod.metadata, pod.spec.node_name
        if metadata.namespace not in self.namespaces or _LABELS.items() - metadata.labels.items():
            return
        if pod.status.container_statuses or pod.status.condition("Ready"):  # A kubelet has it.
            self._node_of[metadata.uid] = node
            self._is_up.setdefault(node, {})[metadata.uid] = _is_up(pod)
            self._on_change(node)

    def gone(self, uid: str) -> None:
        if node := self._node_of.pop(uid, None):
            self._is_up[node][uid] = False
            self._on_change(node)
            asyncio.get_running_loop().call_later(_REMEMBER_S, self._forget, node, uid)

    def _forget(self, node: str, uid: str) -> None:
        del self._is_up[node][uid]
        if not self._is_up[node]:
            del self._is_up[node]
        self._on_change(node)


def _is_up(pod: Pod) -> bool:
    """The agent's probe passes only once it has registered with the kubelet."""
    ready = pod.status.condition("Ready")
    return (
        not pod.metadata.deletion_timestamp
        and (ready is None or ready.status == "True")
        and all(status.state.running for status in pod.status.container_statuses)
    )
