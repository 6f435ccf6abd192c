"""The objects of Dynamic Resource Allocation, in `resource.k8s.io/v1`.

A field of type `Any` is read only to see whether it is set.
"""

from typing import Any, NamedTuple

import msgspec

from vgpu_api.k8s.objects import Metadata, Model, Object, Quantities, Quantity
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.selectors import NodeSelector

# The controller manager frees only the claims that have this finalizer.
FINALIZER = "resource.kubernetes.io/delete-protection"
PCIE_ROOT = "resource.kubernetes.io/pcieRoot"
MOST_DEVICES = 32  # Of one claim.
MOST_CONSUMERS = 256


class DeviceId(NamedTuple):
    """The name of a device in the whole cluster."""

    driver: str
    pool: str
    device: str


class Cel(Model, frozen=True):
    """An expression in the Common Expression Language."""

    expression: str = ""


class Selector(Model, frozen=True):
    """A test that a device must pass."""

    cel: Cel = Cel()


class Opaque(Model, frozen=True):
    """Parameters that only one driver understands."""

    driver: str
    parameters: Any = None


class Config(Model, frozen=True):
    """Parameters for some requests, or for all. Only those of an allocation have a `source`."""

    opaque: Opaque | None = None
    requests: tuple[str, ...] = ()
    source: str = ""


class CapacityRequests(Model, frozen=True):
    """The amounts that a request needs of each device."""

    requests: Quantities = {}


class Exactly(Model, frozen=True):
    """A request for devices of one class."""

    device_class_name: str = ""
    selectors: tuple[Selector, ...] = ()
    allocation_mode: str = "ExactCount"
    count: int = 1
    capacity: CapacityRequests | None = None
    admin_access: bool = False
    tolerations: tuple[Any, ...] = ()


class DeviceRequest(Model, frozen=True):
    """An entry in a claim's `spec.devices.requests`."""

    name: str
    exactly: Exactly | None = None
    first_available: tuple[Exactly, ...] = ()


class Constraint(Model, frozen=True):
    """What the devices of some requests, or of all, must have in common."""

    requests: tuple[str, ...] = ()
    match_attribute: str = ""
    distinct_attribute: str = ""


class DeviceClaim(Model, frozen=True):
    """A claim's `spec.devices`."""

    listed: tuple[DeviceRequest, ...] | None = msgspec.field(default=None, name="requests")
    constraints: tuple[Constraint, ...] = ()
    config: tuple[Config, ...] = ()

    @property
    def requests(self) -> tuple[DeviceRequest, ...]:
        return self.listed or ()  # The API server writes an empty list as null.


class ResourceClaimSpec(Model, frozen=True):
    """A ResourceClaim's `spec`."""

    devices: DeviceClaim = DeviceClaim()


class Result(Model, frozen=True):
    """One device that a request has got."""

    request: str
    driver: str
    pool: str
    device: str
    admin_access: bool = False
    binding_conditions: tuple[str, ...] = ()
    share_id: str = msgspec.field(default="", name="shareID")

    @property
    def id(self) -> DeviceId:
        return DeviceId(self.driver, self.pool, self.device)


class AllocatedDevices(Model, frozen=True):
    """A claim's devices, and all the parameters that their drivers are given."""

    results: tuple[Result, ...] = ()
    config: tuple[Config, ...] = ()


class AllocationResult(Model, frozen=True):
    """A claim's `status.allocation`. Without a selector, every node can use it."""

    devices: AllocatedDevices = AllocatedDevices()
    node_selector: NodeSelector | None = None


class Consumer(Model, frozen=True):
    """An entry in a claim's `status.reservedFor`."""

    resource: str
    name: str
    uid: str
    api_group: str = ""


class ResourceClaimStatus(Model, frozen=True):
    """A ResourceClaim's `status`."""

    allocation: AllocationResult | None = None
    reserved_for: tuple[Consumer, ...] = ()


class ClaimMetadata(Metadata, frozen=True):
    """A ResourceClaim's `metadata`."""

    finalizers: tuple[str, ...] = ()


class ResourceClaim(Object, frozen=True):
    """A ResourceClaim."""

    metadata: ClaimMetadata = msgspec.field(default_factory=ClaimMetadata)
    spec: ResourceClaimSpec = ResourceClaimSpec()
    status: ResourceClaimStatus = ResourceClaimStatus()

    def is_reserved_for(self, uid: str) -> bool:
        return any(each.uid == uid for each in self.status.reserved_for)


class TemplateSpec(Model, frozen=True):
    """A ResourceClaimTemplate's `spec`."""

    spec: ResourceClaimSpec = ResourceClaimSpec()


class ResourceClaimTemplate(Object, frozen=True):
    """What the controller manager makes a claim from, for each pod that names it."""

    spec: TemplateSpec = TemplateSpec()


class DeviceClassSpec(Model, frozen=True):
    """A DeviceClass's `spec`."""

    selectors: tuple[Selector, ...] = ()
    config: tuple[Config, ...] = ()


class DeviceClass(Object, frozen=True):
    """A kind of device that claims can ask for."""

    spec: DeviceClassSpec = DeviceClassSpec()


class Attribute(Model, frozen=True):
    """One attribute of a device. Exactly one field is set."""

    number: int | None = msgspec.field(default=None, name="int")
    flag: bool | None = msgspec.field(default=None, name="bool")
    string: str | None = None
    version: str | None = None


class Capacity(Model, frozen=True):
    """How much a device has of something."""

    value: Quantity = 0


class DeviceTaint(Model, frozen=True):
    """A mark on a device that repels the claims that do not tolerate it."""

    effect: str = ""

    @property
    def repels(self) -> bool:
        return self.effect in ("NoSchedule", "NoExecute")


class Device(Model, frozen=True):
    """A device that a driver publishes. A name without a domain is in the driver's."""

    name: str
    attributes: dict[str, Attribute] = {}
    capacity: dict[str, Capacity] = {}
    taints: tuple[DeviceTaint, ...] = ()
    consumes_counters: tuple[Any, ...] = ()
    binding_conditions: tuple[str, ...] = ()
    binds_to_node: bool = False
    allow_multiple_allocations: bool = False


class Pool(Model, frozen=True):
    """The pool that a ResourceSlice is part of."""

    name: str = ""
    generation: int = 0
    resource_slice_count: int = 1


class ResourceSliceSpec(Model, frozen=True):
    """A ResourceSlice's `spec`. It names no node where several can use its devices."""

    driver: str = ""
    pool: Pool = Pool()
    node_name: str = ""
    listed: tuple[Device, ...] | None = msgspec.field(default=None, name="devices")

    @property
    def devices(self) -> tuple[Device, ...]:
        return self.listed or ()  # The API server writes an empty list as null.


class ResourceSlice(Object, frozen=True):
    """Devices that a DRA driver publishes."""

    spec: ResourceSliceSpec = ResourceSliceSpec()


class TaintSelector(Model, frozen=True):
    """The devices that a DeviceTaintRule is about. A field that is left out selects all."""

    driver: str = ""
    pool: str = ""
    device: str = ""


class DeviceTaintRuleSpec(Model, frozen=True):
    """A DeviceTaintRule's `spec`."""

    device_selector: TaintSelector | None = None
    taint: DeviceTaint = DeviceTaint()


class DeviceTaintRule(Object, frozen=True):
    """An administrator's taint on devices."""

    spec: DeviceTaintRuleSpec = DeviceTaintRuleSpec()

    def taints(self, device: DeviceId) -> bool:
        if (selector := self.spec.device_selector) is None or not self.spec.taint.repels:
            return False
        pairs = zip((selector.driver, selector.pool, selector.device), device, strict=True)
        return all(wanted in ("", given) for wanted, given in pairs)


def claim_names(pod: Pod) -> dict[str, str | None]:
    """The name of each ResourceClaim of a pod, by the pod's own name for it.

    It is None while the claim is yet to be made from its template. One that needs none is left out.
    """
    made = {each.name: each.resource_claim_name for each in pod.status.resource_claim_statuses}
    named = {
        each.name: each.resource_claim_name or made.get(each.name)
        for each in pod.spec.resource_claims
    }
    return {own: name for own, name in named.items() if name != ""}
