"""How many volumes of each CSI driver a node can attach."""

from vgpu_operator.core.hosts import Host
from vgpu_operator.core.pods import Shape
from vgpu_operator.core.refusals import Change, Refusal
from vgpu_operator.core.storage import Storage

AT_LIMIT = Refusal("at the limit of attached volumes", Change.ROOM | Change.STORAGE)


class AttachLimits:
    """Judges one node at a time, because the first node tried nearly always passes."""

    def __init__(self, storage: Storage, shape: Shape) -> None:
        self._storage = storage
        self._disks = {storage.disk_of_claim(use.key) for use in shape.footprint.claims}

    def allow(self, host: Host) -> bool:
        csi_node = self._storage.csi_nodes.get(host.name)
        for driver in (csi_node.spec.drivers or ()) if csi_node and self._disks else ():
            wanted = {disk for disk in self._disks if disk and disk[0] == driver.name}
            if wanted and driver.allocatable.count is not None:
                used, lingering = self._attached(host, driver.name)
                new = wanted - used
                if new and len(used | lingering) + len(new) > driver.allocatable.count:
                    return False
        return True

    def _attached(self, host: Host, driver: str) -> list[set[tuple[str, str]]]:
        """The disks that the node's pods use, and those that a VolumeAttachment holds there."""
        claims = (use for booking in host.bookings.values() for use in booking.footprint.claims)
        used = [self._storage.disk_of_claim(use.key) for use in claims]
        held = self._storage.attached_to(host.name)
        return [{disk for disk in disks if disk and disk[0] == driver} for disks in (used, held)]
