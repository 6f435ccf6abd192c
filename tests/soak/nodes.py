"""What the auditor knows of one node: what befell it, and when the API server showed that."""

import dataclasses
import math
import time

from tests.soak.records import slices_in

STOPPED, REBOOTED = "an agent's stop while the API server was down", "a reboot"


@dataclasses.dataclass
class Outage:
    """A time in which the kubelet had no agent to ask."""

    cause: str
    began: float
    evident: float = math.inf  # When the API server first showed it, or else when it ended.

    def became_evident(self):
        self.evident = min(self.evident, time.monotonic())


class NodeHistory:
    """Follows the Node and the VGPUNode of one name, and the pod of its agent."""

    def __init__(self):
        self.fences = {}
        """By the UID of a pod, the slices that are kept for it here."""
        self.replaced = set()
        """The UIDs of gangs' lost members, whose room is kept for their replacements."""
        self.moves = []
        """The UIDs of moved pods, for whose successors room is held here."""
        self.foreign_mib = {}
        """By GPU, the memory that its agent finds held outside any slice."""
        self._foreign_until = {}
        self.outages = []
        self.troubled_at = -math.inf
        """When it was last seen closed, or with an unhealthy GPU."""
        self._there_since = -math.inf
        self._node = self._vgpunode = self._agent = {}  # Their statuses.

    def is_there(self, since):
        """Whether the Node has existed from then until now."""
        return self._there_since <= since

    def foreign_since(self, uuid, since):
        """Each figure of that GPU. A process outlives its pod while the kubelet is down."""
        earlier = (key for key, until in self._foreign_until.items() if until > since)
        return {0} | {mib for gpu, mib in [*earlier, *self.foreign_mib.items()] if gpu == uuid}

    def outage_begins(self, cause):
        self.outages.append(outage := Outage(cause, time.monotonic()))
        self._look_for_evidence()
        return outage

    def see_node(self, kind, body):
        self._there_since = (
            math.inf if kind == "DELETED" else min(self._there_since, time.monotonic())
        )
        self._node = _status_of(kind, body)
        self._look_for_evidence()

    def see_vgpunode(self, kind, body):
        self._vgpunode = _status_of(kind, body)
        self._foreign_until |= dict.fromkeys(self.foreign_mib.items(), time.monotonic())
        gpus = self._vgpunode.get("gpus", ())
        self.foreign_mib = {gpu["uuid"]: mib for gpu in gpus if (mib := gpu.get("foreignMiB"))}
        usage = self._vgpunode.get("usage", {})
        fences, self.moves = usage.get("fences", ()), list(usage.get("moves", ()))
        self.fences = {each["uid"]: slices_in(each) for each in fences if not each.get("gang")}
        self.replaced = {each["uid"] for each in fences} - self.fences.keys()
        self._look_for_evidence()

    def see_agent(self, kind, body):
        self._agent = _status_of(kind, body)
        self._look_for_evidence()

    @property
    def looks_closed(self):
        """Whether anything in the API server says that a pod would not be admitted here."""
        node, vgpunode = self._node, self._vgpunode
        return (
            node.get("allocatable", {}).get("vgpu.io/gpu", "0") == "0"
            or node.get("nodeInfo", {}).get("bootID") != vgpunode.get("bootID")
            or not any(gpu["slots"] for gpu in vgpunode.get("gpus", ()))
            or not all(each["ready"] for each in self._agent.get("containerStatuses", ()))
        )

    def _look_for_evidence(self):
        is_sick = not all(gpu["healthy"] for gpu in self._vgpunode.get("gpus", ()))
        if self.looks_closed or is_sick:
            self.troubled_at = math.inf
        else:
            self.troubled_at = min(self.troubled_at, time.monotonic())
        if self.outages and self.looks_closed:
            self.outages[-1].became_evident()


def _status_of(kind, body):
    return {} if kind == "DELETED" else body.get("status", {})
