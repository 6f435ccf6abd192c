"""One node with everything that is booked on it."""

from collections.abc import Callable, Iterable, Mapping

import msgspec

from vgpu_api import names, slices
from vgpu_api.k8s.resource_claims import DeviceId
from vgpu_api.slices import IDLE, Load
from vgpu_api.vgpunodes import HOT_PERCENT
from vgpu_operator.core.model import gpu_fit
from vgpu_operator.core.model.allocations import Allocation, Owner
from vgpu_operator.core.model.nodes import Gpu, Inventory, Node
from vgpu_operator.core.model.reservations import RESERVED, SHARED_RESOURCES

_READY_BY = (names.GPU, names.MEMORY, names.CORES)
_NOT_OURS = (Owner.FOREIGN_POD, Owner.STATIC_POD)


class NodeInfo(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A Node, its VGPUNode, and its allocations with their sums. Allocations outlive the two."""

    name: str
    node: Node | None = None
    inventory: Inventory | None = None
    allocations: Mapping[str, Allocation] = {}
    used: Mapping[str, int] = {}
    loads: Mapping[str, Load] = {}
    measured: Mapping[str, float] = {}
    """By GPU, the percent of load last measured, plus the requests of the pods placed since."""

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return self.inventory.gpus if self.inventory else ()

    @property
    def pool(self) -> str:
        return self.inventory.pool if self.inventory else ""

    @property
    def devices(self) -> dict[DeviceId, set[str]]:
        """The other drivers' devices that are taken, each with the claims that have it."""
        taken: dict[DeviceId, set[str]] = {}
        for allocation in self.allocations.values():
            for hold in allocation.resource_claims:
                for device in hold.devices:
                    taken.setdefault(device.id, set()).add(hold.key)
        return taken

    @property
    def unready(self) -> str:
        """Why the node takes no slices. Empty when it is ready."""
        if self.node is None:
            return "there is no Node of this name"
        if self.inventory is None:
            return "it has no VGPUNode"
        if self.inventory.problem:
            return self.inventory.problem
        if not any(gpu.healthy for gpu in self.inventory.gpus):
            return "it has no healthy GPU"
        if not any(gpu.healthy and gpu.slots for gpu in self.inventory.gpus):
            return "its agent offers no slots"
        if self.node.agent_is_down:
            return "its agent's pod is not ready"
        if self.node.boot_id and self.inventory.boot_id not in ("", self.node.boot_id):
            return "it has rebooted, and its agent is not back yet"
        for name in _READY_BY:
            if self.node.allocatable.get(name, 0) <= 0:
                return f"the Node has no allocatable {name}; check that its agent runs"
        return ""

    def closure_to(self, allocation: Allocation) -> str:
        """Why a pod that was placed here could no longer start. Empty when it could."""
        if not allocation.loads:
            return ""
        closed = allocation.loads.keys() - {gpu.uuid for gpu in self.gpus if gpu.in_service}
        return self.unready or (f"GPU {min(closed)} takes no new slices" if closed else "")

    def load(self, gpu: Gpu) -> Load:
        return self.loads.get(gpu.uuid, IDLE)

    def is_hot(self, gpu: Gpu) -> bool:
        return self.measured.get(gpu.uuid, 0) >= HOT_PERCENT

    def measured_with(self, allocation: Allocation) -> dict[str, float]:
        """The load to expect once this pod runs too."""
        measured = dict(self.measured)
        for gpu in self.gpus:
            if gpu.uuid in measured and (load := allocation.loads.get(gpu.uuid)):
                share = slices.dominant_share(load.memory_mib, gpu.size_mib or 1, load.cores, 100)
                measured[gpu.uuid] += share
        return measured

    def free(self, resource: str, *, less: int = 0) -> int:
        """`less` is taken off what is used."""
        allocatable = self.node.allocatable if self.node else {}
        if resource == names.MEMORY_PERCENT and resource not in allocatable:
            return 2**60  # It is no part of readiness, and the kubelet ignores what its Node lacks.
        if RESERVED in self.used and resource in SHARED_RESOURCES:
            less -= self._unspent_shares(resource)
        return max(0, allocatable.get(resource, 0) - self.used.get(resource, 0) + less)

    def share_of(self, resource: str, gpus: int) -> int:
        """What comes with so many of its GPUs, out of what other schedulers' pods leave."""
        total = self.node.allocatable.get(resource, 0) if self.node else 0
        theirs = _sum_of(resource, (a for a in self.allocations.values() if a.owner in _NOT_OURS))
        return max(0, total - theirs) * gpus // (self.gpu_count or 1)

    @property
    def gpu_count(self) -> int:
        """A GPU in MIG mode is one, unless each of its instances counts as a GPU."""
        if not (self.inventory and self.inventory.has_instances):
            return len(self.gpus)
        return len({gpu.uuid if gpu.is_whole else gpu.index for gpu in self.gpus})

    def _unspent_shares(self, resource: str) -> int:
        """The pods on reserved GPUs draw on the share of those, so nothing is counted twice."""
        everything, unspent = self.allocations.values(), 0
        for lot in (each for each in everything if each.owner is Owner.RESERVATION):
            pods = (each for each in everything if not lot.loads.keys().isdisjoint(each.loads))
            unspent += max(0, self.share_of(resource, len(lot.loads)) - _sum_of(resource, pods))
        return unspent

    def bears(self, allocation: Allocation) -> bool:
        """Whether one of its allocations could have been placed beside all the others."""
        held = (each for of_container in allocation.slices.values() for each in of_container)
        exclusive = {each.gpu for each in held if each.cores == 100}
        gpus = {gpu.uuid: gpu for gpu in self.gpus}
        for uuid, own in allocation.loads.items():
            others, gpu = self.loads[uuid].plus(own, -1), gpus.get(uuid)
            if gpu is None or not gpu_fit.bears(gpu, others, own, alone=uuid in exclusive):
                return False
        if devices := [each.id for hold in allocation.resource_claims for each in hold.devices]:
            taken = self.devices
            if any(len(taken[device]) > 1 for device in devices):
                return False
        wanted = allocation.footprint.resources
        return all(self.free(name, less=amount) >= amount for name, amount in wanted)

    @property
    def settled(self) -> "NodeInfo":
        """The same node with only the pods that are there or on their way."""
        return self.without(lambda allocation: allocation.is_tentative)

    def without(self, test: Callable[[Allocation], bool]) -> "NodeInfo":
        node_info = self
        for allocation in filter(test, self.allocations.values()):
            node_info = node_info.without_allocation(allocation.uid)
        return node_info

    def with_allocation(self, allocation: Allocation) -> "NodeInfo":
        return self._summed({**self.allocations, allocation.uid: allocation}, allocation, 1)

    def without_allocation(self, uid: str) -> "NodeInfo":
        allocations = dict(self.allocations)
        return self._summed(allocations, allocations.pop(uid), -1)

    def restated(self, allocation: Allocation) -> "NodeInfo":
        """Replaces the record of an allocation that takes the same room as before."""
        allocations = {**self.allocations, allocation.uid: allocation}
        return msgspec.structs.replace(self, allocations=allocations)

    def _summed(
        self, allocations: Mapping[str, Allocation], changed: Allocation, sign: int
    ) -> "NodeInfo":
        used, loads = dict(self.used), dict(self.loads)
        for resource, amount in changed.footprint.resources:
            used[resource] = used.get(resource, 0) + sign * amount
            if not used[resource]:
                del used[resource]
        for uuid, load in changed.loads.items():
            loads[uuid] = loads.get(uuid, IDLE).plus(load, sign)
            if loads[uuid] == IDLE:
                del loads[uuid]
        return msgspec.structs.replace(self, allocations=allocations, used=used, loads=loads)


def _sum_of(resource: str, allocations: Iterable[Allocation]) -> int:
    return sum(dict(each.footprint.resources).get(resource, 0) for each in allocations)
