"""The fields of Kubernetes' storage objects that decide where a volume can be used."""

import msgspec

from vgpu_api.k8s.objects import Model, Object, Quantities, Quantity
from vgpu_api.k8s.pods import Resources
from vgpu_api.k8s.selectors import LabelSelector, NodeSelector

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"


class Phase(Model, frozen=True):
    """The `status` of a claim or a volume, of which we read only the phase."""

    phase: str = ""


class StorageSpec(Model, frozen=True):
    """The fields that the specs of claims and volumes have in common."""

    access_modes: tuple[str, ...] = ()
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class ClaimSpec(StorageSpec, frozen=True):
    """A PersistentVolumeClaim's `spec`."""

    volume_name: str = ""
    selector: LabelSelector | None = None
    resources: Resources = msgspec.field(default_factory=Resources)


class Claim(Object, frozen=True):
    """A PersistentVolumeClaim."""

    spec: ClaimSpec = msgspec.field(default_factory=ClaimSpec)
    status: Phase = Phase()

    @property
    def bound(self) -> bool:
        return bool(self.spec.volume_name) and BIND_COMPLETED in self.metadata.annotations


class ClaimRef(Model, frozen=True):
    """A volume's reference to the claim that it is bound to or reserved for."""

    namespace: str = ""
    name: str = ""
    uid: str = ""


class CsiSource(Model, frozen=True):
    """The CSI driver of a volume, and that driver's ID for it."""

    driver: str
    volume_handle: str


class VolumeAffinity(Model, frozen=True):
    """The nodes from which a volume can be reached."""

    required: NodeSelector | None = None


class VolumeSpec(StorageSpec, frozen=True):
    """A PersistentVolume's `spec`."""

    capacity: Quantities = {}
    claim_ref: ClaimRef | None = None
    node_affinity: VolumeAffinity = VolumeAffinity()
    csi: CsiSource | None = None
    aws_elastic_block_store: object = None
    azure_disk: object = None
    cinder: object = None
    gce_persistent_disk: object = None
    vsphere_volume: object = None


class Volume(Object, frozen=True):
    """A PersistentVolume."""

    spec: VolumeSpec = msgspec.field(default_factory=VolumeSpec)
    status: Phase = Phase()


def class_of(item: Claim | Volume) -> str:
    return item.metadata.annotations.get(_BETA_CLASS, item.spec.storage_class_name)


class TopologyLabel(Model, frozen=True):
    """A node label, and the values of it that a StorageClass allows."""

    key: str
    values: tuple[str, ...] = ()


class TopologyTerm(Model, frozen=True):
    """An entry in a StorageClass's `allowedTopologies`."""

    match_label_expressions: tuple[TopologyLabel, ...] = ()


class StorageClass(Object, frozen=True):
    """A StorageClass, which says who provisions its volumes, when and where."""

    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class AttachLimit(Model, frozen=True):
    """The most volumes that a CSI driver can attach to a node."""

    count: int | None = None


class NodeDriver(Model, frozen=True):
    """A CSI driver that is installed on a node."""

    name: str
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Model, frozen=True):
    """A CSINode's `spec`."""

    drivers: tuple[NodeDriver, ...] | None = None


class CsiNode(Object, frozen=True):
    """A CSINode, which lists the CSI drivers of the node of the same name."""

    spec: CsiNodeSpec = CsiNodeSpec()


class CsiDriverSpec(Model, frozen=True):
    """A CSIDriver's `spec`."""

    storage_capacity: bool = False


class CsiDriver(Object, frozen=True):
    """A CSIDriver, which says whether the driver publishes its free capacity."""

    spec: CsiDriverSpec = CsiDriverSpec()


class StorageCapacity(Object, frozen=True):
    """A CSIStorageCapacity: the room that a StorageClass has left for some nodes."""

    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None


class AttachmentSource(Model, frozen=True):
    """The volume that a VolumeAttachment attaches."""

    persistent_volume_name: str = ""


class AttachmentSpec(Model, frozen=True):
    """A VolumeAttachment's `spec`."""

    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class Attachment(Object, frozen=True):
    """A VolumeAttachment, which ties a volume to a node even after its pod has gone."""

    spec: AttachmentSpec = AttachmentSpec()
