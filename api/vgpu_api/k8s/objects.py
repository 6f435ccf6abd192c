"""The few fields of Kubernetes' own objects that we read.

The client's generated models cost 500 µs a pod, so raw JSON is decoded straight into these.
"""

from typing import Any

import msgspec

Body = dict[str, Any]
"""An object as raw JSON."""

Quantity = str | int | float
Quantities = dict[str, Quantity]


class Model(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True, gc=False):
    """The base of every decoded type. It is immutable, and its JSON names are in camel case."""


class Owner(Model, frozen=True):
    """An entry in an object's `ownerReferences`."""

    uid: str
    controller: bool = False
    api_version: str = ""
    kind: str = ""
    name: str = ""


class Metadata(Model, frozen=True):
    """An object's `metadata`."""

    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str | None = None
    deletion_timestamp: str | None = None
    owner_references: tuple[Owner, ...] = ()
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}


class Object(Model, frozen=True):
    """Any Kubernetes object, of which only the metadata is read."""

    metadata: Metadata = msgspec.field(default_factory=Metadata)

    @property
    def key(self) -> str:
        """The name, as people write it: namespace/name where there is a namespace."""
        namespace, name = self.metadata.namespace, self.metadata.name
        return f"{namespace}/{name}" if namespace else name


class Condition(Model, frozen=True):
    """An entry in an object's `status.conditions`."""

    type: str
    status: str = ""
    reason: str = ""
    message: str = ""


class TimedCondition(Condition, frozen=True):
    """A condition with the time at which it last changed."""

    last_transition_time: str | None = None


class Taint(Model, frozen=True):
    """A mark on a Node that repels the pods that do not tolerate it."""

    key: str
    effect: str
    value: str = ""


class NodeSpec(Model, frozen=True):
    """A Node's `spec`."""

    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(Model, frozen=True):
    """The versions that a kubelet reports in its Node's `status.nodeInfo`."""

    container_runtime_version: str = ""
    boot_id: str = msgspec.field(default="", name="bootID")


class NodeStatus(Model, frozen=True):
    """A Node's `status`."""

    node_info: NodeInfo = NodeInfo()
    conditions: tuple[Condition, ...] = ()
    capacity: Quantities = {}
    allocatable: Quantities = {}
    declared_features: tuple[str, ...] = ()


class Node(Object, frozen=True):
    """A Kubernetes Node."""

    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)
