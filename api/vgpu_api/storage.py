"""The fields of Kubernetes' storage objects that decide where a volume can be used."""

import msgspec

from vgpu_api.objects import Model, Object, Quantities, Quantity
from vgpu_api.pods import Resources
from vgpu_api.selectors import LabelSelector, NodeSelector

SELECTED_NODE = "volume.kubernetes.io/selected-node"
BIND_COMPLETED = "pv.kubernetes.io/bind-completed"
BOUND_BY_CONTROLLER = "pv.kubernetes.io/bound-by-controller"
_BETA_CLASS = "volume.beta.kubernetes.io/storage-class"


class Phase(Model, frozen=True):
    phase: str = ""


class StorageSpec(Model, frozen=True):
    """What claims and volumes have in common."""

    access_modes: tuple[str, ...] = ()
    storage_class_name: str = ""
    volume_mode: str = "Filesystem"
    volume_attributes_class_name: str = ""


class ClaimSpec(StorageSpec, frozen=True):
    volume_name: str = ""
    selector: LabelSelector | None = None
    resources: Resources = msgspec.field(default_factory=Resources)


class Claim(Object, frozen=True):
    spec: ClaimSpec = msgspec.field(default_factory=ClaimSpec)
    status: Phase = Phase()

    @property
    def bound(self) -> bool:
        return bool(self.spec.volume_name) and BIND_COMPLETED in self.metadata.annotations


class ClaimRef(Model, frozen=True):
    namespace: str = ""
    name: str = ""
    uid: str = ""


class CsiSource(Model, frozen=True):
    driver: str
    volume_handle: str


class VolumeAffinity(Model, frozen=True):
    required: NodeSelector | None = None


class VolumeSpec(StorageSpec, frozen=True):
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
    spec: VolumeSpec = msgspec.field(default_factory=VolumeSpec)
    status: Phase = Phase()


def class_of(item: Claim | Volume) -> str:
    return item.metadata.annotations.get(_BETA_CLASS, item.spec.storage_class_name)


class TopologyLabel(Model, frozen=True):
    key: str
    values: tuple[str, ...] = ()


class TopologyTerm(Model, frozen=True):
    match_label_expressions: tuple[TopologyLabel, ...] = ()


class StorageClass(Object, frozen=True):
    provisioner: str = ""
    volume_binding_mode: str = "Immediate"
    allowed_topologies: tuple[TopologyTerm, ...] = ()


class AttachLimit(Model, frozen=True):
    count: int | None = None


class NodeDriver(Model, frozen=True):
    name: str
    allocatable: AttachLimit = AttachLimit()


class CsiNodeSpec(Model, frozen=True):
    drivers: tuple[NodeDriver, ...] | None = None


class CsiNode(Object, frozen=True):
    spec: CsiNodeSpec = CsiNodeSpec()


class CsiDriverSpec(Model, frozen=True):
    storage_capacity: bool = False


class CsiDriver(Object, frozen=True):
    spec: CsiDriverSpec = CsiDriverSpec()


class StorageCapacity(Object, frozen=True):
    storage_class_name: str = ""
    node_topology: LabelSelector | None = None
    capacity: Quantity | None = None
    maximum_volume_size: Quantity | None = None


class AttachmentSource(Model, frozen=True):
    persistent_volume_name: str = ""


class AttachmentSpec(Model, frozen=True):
    node_name: str = ""
    source: AttachmentSource = AttachmentSource()


class Attachment(Object, frozen=True):
    spec: AttachmentSpec = AttachmentSpec()
