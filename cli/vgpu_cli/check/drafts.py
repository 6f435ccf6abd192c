"""Finds the pods that an object would make, and the GPUs in it that belong to none of them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Body
from vgpu_cli.check import fields, signs
from vgpu_cli.check.files import Manifest

_MOST_PROBLEMS = 5
_OWN_GROUPS = ("", "apps", "autoscaling", "batch", "extensions", "policy")
_TEMPLATES = ("containers", "template", "jobTemplate")
# These speak of GPUs, and make no pods. Nor do Kubernetes' own kinds, apart from its workloads.
_GROUPS_WITHOUT_PODS = frozenset(
    [
        names.GROUP,
        "kueue.x-k8s.io",
        "monitoring.coreos.com",
        "quota.koordinator.sh",
        "scheduling.koordinator.sh",
        "scheduling.run.ai",
        "scheduling.sigs.k8s.io",
        "scheduling.volcano.sh",
        "scheduling.x-k8s.io",
    ]
)


class Draft(NamedTuple):
    """A pod as an object would make it: from a template, or from a bare request for GPUs."""

    source: Manifest
    title: str  # Such as Deployment/web, or MPIJob/train Worker.
    body: Body
    problems: tuple[str, ...] = ()  # The fields that Kubernetes would refuse or drop.
    bare_request: str = ""  # The path of the request, where there is no template.
    role: str = ""  # The template's name, where the object has several.

    def check_fields(self) -> None:
        if self.problems:
            raise InvalidError(". ".join(self.problems[:_MOST_PROBLEMS]))


class Doubt(NamedTuple):
    """A reason to think that an object's pods get GPUs which no draft shows."""

    source: Manifest
    title: str
    reason: str


class _Place(NamedTuple):
    """Where the search is: the path, the title of what it finds there, and that pod's name."""

    path: str
    title: str
    identity: Body
    role: str = ""


def in_all(manifests: list[Manifest]) -> tuple[list[Draft], list[Doubt]]:
    searches = [_Search(each) for each in manifests if _may_make_pods(each)]
    given = {(each.kind, each.name) for each in manifests}
    drafts = [draft for search in searches for draft in search.drafts]
    return drafts, [doubt for search in searches for doubt in search.doubts(given)]


def _may_make_pods(manifest: Manifest) -> bool:
    group, kind = manifest.group, manifest.kind
    if (group, kind) in fields.WORKLOADS or kind == "ConfigMap":  # Programs keep templates there.
        return True
    if group in _GROUPS_WITHOUT_PODS or group.endswith(".k8s.io"):
        return False
    if _is_kubernetes_own(manifest):  # With a template, its kind is a slip.
        return not _mapping(manifest.body.get("spec")).keys().isdisjoint(_TEMPLATES)
    return kind != "CustomResourceDefinition"


def _is_kubernetes_own(manifest: Manifest) -> bool:
    return "apiVersion" in manifest.body and manifest.group in _OWN_GROUPS


class _Search:
    """Takes one object apart into drafts, and keeps what is left of it."""

    def __init__(self, source: Manifest) -> None:
        self.drafts: list[Draft] = []
        self._source = source
        self._title = _title_of(source.body) or source.kind or "unnamed"
        self._is_stored = "uid" in _metadata(source.body)
        self._is_workload = (source.group, source.kind) in fields.WORKLOADS
        self._rest = self._take(source.body, _Place("", self._title, {}))
        is_strict = (
            _is_kubernetes_own(source) and source.kind != "ConfigMap" and not self._is_stored
        )
        if is_strict and (problems := tuple(fields.problems_of_workload(source))):
            body = {"metadata": {"name": source.name}}
            self.drafts, self._rest = [Draft(source, self._title, body, problems)], {}

    def doubts(self, given: set[tuple[str, str]]) -> Iterator[Doubt]:
        """`given` has the kind and the name of every object among the inputs."""
        containers = [each for draft in self.drafts for each in _containers(draft.body.get("spec"))]
        has_gpus = any(_asks_for_gpus(each.get("resources")) for each in containers)
        # Beside a request that we can read, a field such as Ray's num-gpus only repeats it.
        vague_counts = not (has_gpus or self._is_workload or self._source.kind == "ConfigMap")
        paths = [path for path, certain in signs.find(self._rest, "") if certain or vague_counts]
        if paths and not (self._is_workload and self._is_stored):
            more = f" and {len(paths) - 1} more" if len(paths) > 1 else ""
            yield self._doubt(
                f"GPUs seem to be asked for outside any container, at {paths[0]}{more}; check a "
                "pod that it has made, with kubectl get pod NAME -o yaml | vgpu check"
            )
        runtime = _mapping(_mapping(self._source.body.get("spec")).get("runtimeRef"))
        named = str(runtime.get("kind", "ClusterTrainingRuntime")), str(runtime.get("name"))
        if runtime and named not in given and not has_gpus:
            yield self._doubt(f"its pods come from {'/'.join(named)}; add that to the inputs")
        if missing := sorted({each for draft in self.drafts for each in _claims(draft)} - given):
            what = "/".join(missing[0])
            yield self._doubt(f"its resourceClaims may hold GPUs; add {what} to the inputs")

    def _doubt(self, reason: str) -> Doubt:
        return Doubt(self._source, self._title, reason)

    def _take(self, value: Any, place: _Place) -> Any:
        """Returns the value without the templates and requests in it, which become drafts."""
        if isinstance(value, list):
            at = (place._replace(path=f"{place.path}[{index}]") for index in range(len(value)))
            return list(map(self._take, value, at))
        if not isinstance(value, dict):
            return value
        metadata = _metadata(value)
        own = {key: metadata[key] for key in ("name", "namespace") if metadata.get(key)}
        place = place._replace(title=_title_of(value) or place.title, identity=place.identity | own)
        if "containers" in _mapping(value.get("spec")):
            spec = self._take_pod(metadata, value["spec"], _below(place, "spec"))
            value = {key: item for key, item in value.items() if key != "metadata"} | {"spec": spec}
        elif any("image" in each or "resources" in each for each in _containers(value)):
            inline = {key: value[key] for key in ("labels", "annotations") if key in value}
            rest = self._take_pod(metadata or inline, value, place)
            value = {key: item for key, item in rest.items() if key not in ("metadata", *inline)}
        if self._is_workload and self.drafts:
            return {key: item for key, item in value.items() if key != "spec"}
        # Where a workload has several templates, each is under a role's name.
        role = (value.get("name") or value.get("groupName")) if "template" in value else None
        rest = {}
        for key, item in value.items():
            if key != "status" and _asks_for_gpus(item) and not self._is_workload:
                self._take_request(item, value, _below(place, key))
            elif key != "status":
                part = str(role or (key if key[:1].isupper() else ""))
                rest[key] = self._take(item, _below(place, key, part))
        return rest

    def _take_pod(self, metadata: Body, spec: Body, place: _Place) -> Body:
        """Returns the fields of the spec in which another project may ask for more GPUs."""
        problems: tuple[str, ...] = ()
        if self._is_stored:  # Its scheduler chose the node.
            spec.pop("nodeName", None)
        elif not self._is_workload:
            beside = f"{place.path.removesuffix('spec')}metadata"
            problems = (
                *fields.problems(metadata, "V1ObjectMeta", beside, extended=True),
                *fields.problems(spec, "V1PodSpec", place.path, extended=True),
            )
        if not self._is_workload:  # As in Knative, the controller names the containers.
            for index, container in enumerate(_containers(spec)):
                container.setdefault("name", f"container-{index + 1}")
        body = {"metadata": metadata | place.identity, "spec": spec}
        self.drafts.append(Draft(self._source, place.title, body, problems, role=place.role))
        rest = {key: item for key, item in spec.items() if key not in fields.of("V1PodSpec")}
        return rest | {"resources": spec["resources"]} if "resources" in spec else rest

    def _take_request(self, resources: Body, holder: Body, place: _Place) -> None:
        """As in a TrainJob or in KServe, whose controllers add the rest."""
        model = "V1ResourceRequirements"
        problems = tuple(fields.problems(resources, model, place.path, extended=True))
        name = holder["name"] if isinstance(holder.get("name"), str) else "main"
        spec = {"containers": [{"name": name, "resources": resources}]}
        body = {"metadata": dict(place.identity), "spec": spec}
        self.drafts.append(Draft(self._source, place.title, body, problems, place.path))


def _below(place: _Place, key: str, role: str = "") -> _Place:
    path, identity = f"{place.path}.{key}" if place.path else key, place.identity
    if role and "name" in identity:
        identity = identity | {"name": f"{identity['name']}-{role}".lower()}
    return _Place(
        path, f"{place.title} {role}" if role else place.title, identity, role or place.role
    )


def _title_of(value: Body) -> str:
    if "kind" not in value or "metadata" not in value:
        return ""
    metadata = _metadata(value)
    title = f"{value['kind']}/{metadata.get('name') or metadata.get('generateName', '')}"
    is_stored = "uid" in metadata and metadata.get("namespace")
    return f"{title} in {metadata['namespace']}" if is_stored else title


def _asks_for_gpus(resources: object) -> bool:
    sides = (_mapping(_mapping(resources).get(side)) for side in ("limits", "requests"))
    return any(signs.is_resource(name) for side in sides for name in side)


def _containers(spec: object) -> list[Body]:
    lists = (_mapping(spec).get(key) for key in ("containers", "initContainers"))
    return [each for some in lists if isinstance(some, list) for each in some if _mapping(each)]


def _claims(draft: Draft) -> Iterator[tuple[str, str]]:
    """The kind and the name of what each of its claims comes from."""
    entries = _mapping(draft.body.get("spec")).get("resourceClaims")
    for entry in map(_mapping, entries if isinstance(entries, list) else ()):
        if name := entry.get("resourceClaimName"):
            yield "ResourceClaim", str(name)
        else:
            yield "ResourceClaimTemplate", str(entry.get("resourceClaimTemplateName"))


def _metadata(value: Body) -> Body:
    return _mapping(value.get("metadata"))


def _mapping(value: object) -> Body:
    return value if isinstance(value, dict) else {}
