"""The inputs as a cluster: their queues, namespaces, PodGroups, PriorityClasses and owners."""

from collections.abc import Iterator
from typing import TypeVar

import msgspec

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Body, Metadata, Object, Owner
from vgpu_api.k8s.policies import ForeignObject, PriorityClass, VGPUQueue
from vgpu_cli.check import controllers
from vgpu_cli.check.claims import ClaimSpecs
from vgpu_cli.check.drafts import Draft
from vgpu_cli.check.files import Manifest
from vgpu_cli.check.kueue import Kueue, KueueObject
from vgpu_operator.core.planner import Planner
from vgpu_operator.parsing import conventions, groups, owners, policies
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.parsing.owners import Chain
from vgpu_operator.parsing.workloads import Workload

T = TypeVar("T", bound=Object)

_SYSTEM_CLASSES = {"system-cluster-critical": 2_000_000_000, "system-node-critical": 2_000_001_000}


class _Class(PriorityClass, frozen=True):
    """A PriorityClass, as the API server reads it when it admits a pod."""

    global_default: bool = False


class Surroundings:
    """Holds a planner that knows the inputs, and gives a draft what a cluster would give it."""

    def __init__(
        self, inputs: list[Manifest], drafts: list[Draft], namespace: str, dialects: DialectOptions
    ) -> None:
        self.claims = ClaimSpecs(inputs, namespace)
        self.errors = list(self.claims.errors)
        self._inputs = [*filter(None, map(_group_of, drafts)), *inputs]
        self._namespace = namespace
        self._by_name = {(each.kind, self._home_of(each.body), each.name): each for each in inputs}
        self.classes = {name: _Class(value=value) for name, value in _SYSTEM_CLASSES.items()}
        self.classes |= {c.key: c for c in self._all("scheduling.k8s.io", "PriorityClass", _Class)}
        defaults = (name for name, each in self.classes.items() if each.global_default)
        self._default_class = next(defaults, "")
        self.pod_groups = {
            kind.key(each.metadata.namespace or namespace, each.metadata.name): (kind, each)
            for kind in conventions.GROUP_KINDS
            for each in self._all(kind.api_group, "PodGroup", ForeignObject)
        }
        queues = [policies.queue(each) for each in self._all(names.GROUP, "VGPUQueue", VGPUQueue)]
        self.has_queues = bool(queues)
        self.kueue = Kueue(lambda kind: self._all("kueue.x-k8s.io", kind, KueueObject))
        planner = Planner()
        planner.set_queues(queues)
        planner.set_priority_classes({name: each.value for name, each in self.classes.items()})
        planner.set_groups(
            {
                key: groups.parse(kind, each, self.classes, dialects)
                for key, (kind, each) in self.pod_groups.items()
            }
        )
        for each in self._all("", "Namespace", Object):
            planner.set_namespace(each.metadata.name, each.metadata.labels)
        self.view = planner.view

    def complete(self, draft: Draft) -> Chain:
        """Adds what its controller and the API server would. Returns its owners.

        Raises InvalidError or msgspec.ValidationError.
        """
        metadata, spec = draft.body["metadata"], draft.body["spec"]
        metadata["namespace"] = namespace = self._home_of(draft.body)
        known = msgspec.convert(metadata, Metadata)
        if draft.source.kind == "Pod":
            chain = self._owners_from(owners.of_pod(known), namespace)
        else:
            made = controllers.behind(draft)
            metadata["annotations"] = made.keys | known.annotations
            spec |= made.spec | spec
            chain = [owners.parse(each) for each in made.owners]
            chain += self._owners_from(owners.above(chain[-1].metadata), namespace)
            kind = {"apiVersion": chain[0].api_version, "kind": chain[0].kind}
            owner = {"uid": chain[0].metadata.uid, "name": chain[0].metadata.name or "unnamed"}
            metadata["ownerReferences"] = [kind | owner]
        name = spec.get("priorityClassName") or self._default_class
        if "priority" not in spec and (found := self.classes.get(str(name))):
            spec |= {"priorityClassName": name, "priority": found.value}
        return chain

    def group(self, key: str) -> ForeignObject:
        """A PodGroup that is not among the inputs is an empty one."""
        return self.pod_groups.get(key, (None, ForeignObject()))[1]

    def class_of_group(self, key: str) -> str:
        return str(self.group(key).spec.get("priorityClassName") or "")

    def _owners_from(self, owner: Owner | None, namespace: str) -> list[Workload]:
        chain: list[Workload] = []
        while owner and (found := self._by_name.get((owner.kind, namespace, owner.name))):
            if (parsed := owners.parse(found.body)) in chain:
                raise InvalidError(f"{owner.kind} {owner.name} owns itself; see ownerReferences")
            chain.append(parsed)
            owner = owners.above(parsed.metadata)
        return chain

    def _home_of(self, body: Body) -> str:
        metadata = body.get("metadata")
        return str((isinstance(metadata, dict) and metadata.get("namespace")) or self._namespace)

    def _all(self, group: str, kind: str, model: type[T]) -> Iterator[T]:
        for each in self._inputs:
            if each.kind == kind and each.group == group:
                try:
                    yield msgspec.convert(each.body, model)
                except msgspec.ValidationError as error:
                    self.errors.append(f"{each.file}: {kind}/{each.name} is not valid: {error}")


def _group_of(draft: Draft) -> Manifest | None:
    if (spec := controllers.behind(draft).volcano_group) is None:
        return None
    kind = {"apiVersion": "scheduling.volcano.sh/v1beta1", "kind": "PodGroup"}
    metadata = {"name": draft.source.name, "namespace": draft.body["metadata"].get("namespace", "")}
    return Manifest(draft.source.file, kind | {"metadata": metadata, "spec": spec})
