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
    pass


class Owner(Model, frozen=True):
    uid: str
    controller: bool = False


class Metadata(Model, frozen=True):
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
    metadata: Metadata = msgspec.field(default_factory=Metadata)

    @property
    def key(self) -> str:
        """The name, as people write it: namespace/name where there is a namespace."""
        namespace, name = self.metadata.namespace, self.metadata.name
        return f"{namespace}/{name}" if namespace else name


class Condition(Model, frozen=True):
    type: str
    status: str = ""
    reason: str = ""
    message: str = ""


class TimedCondition(Condition, frozen=True):
    last_transition_time: str | None = None


class Taint(Model, frozen=True):
    key: str
    effect: str
    value: str = ""


class NodeSpec(Model, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(Model, frozen=True):
    container_runtime_version: str = ""


class NodeStatus(Model, frozen=True):
    node_info: NodeInfo = NodeInfo()
    conditions: tuple[Condition, ...] = ()
    capacity: Quantities = {}
    allocatable: Quantities = {}
    declared_features: tuple[str, ...] = ()


class Node(Object, frozen=True):
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)
