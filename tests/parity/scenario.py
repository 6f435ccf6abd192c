"""One cluster and the pods that probe it, as manifests."""

import dataclasses

PROBE_GATE = "parity.test/wait"
NAMESPACES = {
    "default": {},
    "north": {"team": "red", "stage": "live"},
    "south": {"team": "blue", "stage": "live"},
}


@dataclasses.dataclass
class Item:
    """An object, and what happens to it once it is created."""

    plural: str
    body: dict
    status: dict | None = None
    deleting: bool = False

    @property
    def name(self):
        return self.body["metadata"]["name"]

    @property
    def namespace(self):
        return self.body["metadata"].get("namespace")

    @property
    def uid(self):
        """Stands in for the UID until the API server has chosen one."""
        return f"uid-of:{self.plural}/{self.name}"


@dataclasses.dataclass
class Scenario:
    seed: int = 0
    items: list[Item] = dataclasses.field(default_factory=list)
    probes: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """The features that each probe was given, by its name."""

    def add(self, plural, name, metadata=None, **fields):
        item = Item(plural, {"metadata": {"name": name, **(metadata or {})}, **fields})
        self.items.append(item)
        return item

    def add_pod(self, name, namespace="default", labels=None, **spec):
        metadata = {"namespace": namespace, "labels": labels or {}}
        spec = {"containers": [{"name": "main", "image": "app"}], **spec}
        return self.add("pods", name, metadata, spec=spec)

    def add_probe(self, name, namespace="default", labels=None, features=(), **spec):
        self.probes[name] = list(features)
        return self.add_pod(name, namespace, labels, schedulingGates=[{"name": PROBE_GATE}], **spec)

    def all(self, plural):
        return [item for item in self.items if item.plural == plural]

    def names(self, plural):
        return [item.name for item in self.all(plural)]

    def fresh_name(self, prefix):
        return f"{prefix}-{len(self.items):04}"
