"""How many volumes of each CSI driver a node can attach."""

from collections.abc import Iterator

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.node_info import NodeInfo
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.model.storage import Disk, Storage
from vgpu_operator.core.placement.filters.protocol import NodeCheck, Query

AT_LIMIT = Reason("at the limit of attached volumes", ClusterEvent.ROOM | ClusterEvent.STORAGE)


def check(ledger: Ledger, query: Query) -> Iterator[NodeCheck]:
    """It judges one node at a time, because the first node tried nearly always passes."""
    storage = ledger.storage
    if disks := [storage.disk_of_claim(use.key) for use in query.shape.footprint.claims]:
        yield lambda row: () if _fit(storage, ledger.nodes.node_infos[row], disks) else AT_LIMIT


def _fit(storage: Storage, node: NodeInfo, disks: list[Disk | None]) -> bool:
    csi_node = storage.csi_nodes.get(node.name)
    drivers = csi_node.spec.drivers if csi_node else None
    for driver in drivers or ():
        wanted = {disk for disk in disks if disk and disk[0] == driver.name}
        if wanted and driver.allocatable.count is not None:
            used, lingering = _attached(storage, node, driver.name)
            new = wanted - used
            if new and len(used | lingering) + len(new) > driver.allocatable.count:
                return False
    return True


def _attached(storage: Storage, node: NodeInfo, driver: str) -> list[set[Disk]]:
    """The disks that the node's pods use, and those that a VolumeAttachment keeps there."""
    claims = (use for each in node.allocations.values() for use in each.footprint.claims)
    used = [storage.disk_of_claim(use.key) for use in claims]
    kept = storage.attached_to(node.name)
    return [{disk for disk in disks if disk and disk[0] == driver} for disks in (used, kept)]
