"""The cluster's storage objects, by name."""

import dataclasses
from typing import Any

from vgpu_api.k8s import storage
from vgpu_api.k8s.objects import Object
from vgpu_api.k8s.storage import (
    Attachment,
    Claim,
    CsiDriver,
    CsiNode,
    StorageCapacity,
    StorageClass,
    Volume,
)

# Built-in volume types that CSI drivers serve: the volume's field, its provisioner, the driver.
_MIGRATED = (
    ("aws_elastic_block_store", "kubernetes.io/aws-ebs", "ebs.csi.aws.com"),
    ("azure_disk", "kubernetes.io/azure-disk", "disk.csi.azure.com"),
    ("cinder", "kubernetes.io/cinder", "cinder.csi.openstack.org"),
    ("gce_persistent_disk", "kubernetes.io/gce-pd", "pd.csi.storage.gke.io"),
    ("vsphere_volume", "kubernetes.io/vsphere-volume", "csi.vsphere.vmware.com"),
)
_DRIVER_OF_PROVISIONER = {provisioner: driver for _, provisioner, driver in _MIGRATED}

Disk = tuple[str, str]
"""A driver, and its name for a volume."""


@dataclasses.dataclass
class Storage:
    """Every object that bears on where a volume can be used. `set` is the only way to write."""

    claims: dict[str, Claim] = dataclasses.field(default_factory=dict)
    volumes: dict[str, Volume] = dataclasses.field(default_factory=dict)
    classes: dict[str, StorageClass] = dataclasses.field(default_factory=dict)
    csi_nodes: dict[str, CsiNode] = dataclasses.field(default_factory=dict)
    csi_drivers: dict[str, CsiDriver] = dataclasses.field(default_factory=dict)
    capacities: dict[str, StorageCapacity] = dataclasses.field(default_factory=dict)
    attachments: dict[str, Attachment] = dataclasses.field(default_factory=dict)
    _attached: dict[str, list[Disk]] | None = None

    def set(self, kind: type[Object], key: str, item: Object | None) -> None:
        """No `item` means that the object has gone."""
        items: dict[type[Object], dict[str, Any]] = {
            Claim: self.claims,
            Volume: self.volumes,
            StorageClass: self.classes,
            CsiNode: self.csi_nodes,
            CsiDriver: self.csi_drivers,
            StorageCapacity: self.capacities,
            Attachment: self.attachments,
        }
        if item is None:
            items[kind].pop(key, None)
        else:
            items[kind][key] = item
        self._attached = None

    def attached_to(self, node: str) -> list[Disk]:
        """As in kube-scheduler, the attachment of a built-in type of volume does not count."""
        if self._attached is None:
            self._attached = {}
            for attachment in self.attachments.values():
                volume = self.volumes.get(attachment.spec.source.persistent_volume_name)
                if volume and (csi := volume.spec.csi):
                    disks = self._attached.setdefault(attachment.spec.node_name, [])
                    disks.append((csi.driver, csi.volume_handle))
        return self._attached.get(node, [])

    def disk_of_claim(self, key: str) -> Disk | None:
        if (claim := self.claims.get(key)) is None:
            return None
        if volume := self.volumes.get(claim.spec.volume_name):
            return _disk_of(volume)
        if (kind := self.classes.get(storage.class_of(claim))) is None:
            return None
        return _DRIVER_OF_PROVISIONER.get(kind.provisioner, kind.provisioner), f"claim {key}"


def _disk_of(volume: Volume) -> Disk | None:
    if volume.spec.csi:
        return volume.spec.csi.driver, volume.spec.csi.volume_handle
    drivers = (driver for field, _, driver in _MIGRATED if getattr(volume.spec, field))
    return next(((driver, f"volume {volume.key}") for driver in drivers), None)
