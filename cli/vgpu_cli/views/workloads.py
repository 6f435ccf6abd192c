"""A controller's object, such as a Deployment: the pods beneath it, and why any are missing."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import msgspec

from vgpu_api import text
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Body, Object
from vgpu_api.k8s.pods import Pod
from vgpu_cli.views import reader
from vgpu_cli.views.discovery import Resource
from vgpu_cli.views.printing import Report

# These make pods for others, and it is on them that a refusal is recorded.
_GO_BETWEENS = {("apps", "ReplicaSet"), ("apps", "StatefulSet"), ("batch", "Job")}
_TELLING_CONDITIONS = ("ReplicaFailure", "Failed", "Complete", "Succeeded")


class WorkloadReport(Report, kw_only=True):
    """What has become of a workload's pods. The cause says why it has too few."""

    name: str
    bound: int
    waiting: list[str]
    finished: int
    cause: str

    def lines(self) -> Iterator[str]:
        waiting = f"{len(self.waiting)} waiting"
        if self.waiting:
            waiting += f" ({text.some(self.waiting)})"
        bound = text.count(self.bound, "pod")
        yield text.printable(f"{self.name}: {bound} bound, {waiting}, {self.finished} finished")
        if self.cause:
            yield text.printable(self.cause)


class Workload(NamedTuple):
    """A workload as it was read. Its speaker is the pod that has waited longest, or else any."""

    body: Body
    report: WorkloadReport
    speaker: Pod | None


async def read(
    kube: Kube, resources: Sequence[Resource], resource: Resource, namespace: str, name: str
) -> Workload:
    if (body := await kube.find(resource.path(namespace, name), Body)) is None:
        raise InvalidError(
            f"there is no {resource.kind} {name} in namespace {namespace}; choose one with -n"
        )
    nearby = await kube.list(reader.path_of("/api/v1", namespace, "pods"), Pod)
    others = [each for each in resources if each != resource]
    family = _beneath(body["metadata"]["uid"], await _with_owners(kube, others, namespace, nearby))
    pods = [pod for pod in nearby if pod.metadata.uid in family]
    live = [pod for pod in pods if not (pod.finished or pod.metadata.deletion_timestamp)]
    live.sort(key=lambda pod: (bool(pod.spec.node_name), pod.metadata.creation_timestamp, pod.key))
    cause = ""
    if not live or len(live) < _wanted(body):
        cause = _own_cause(body) or await _refusal(kube, namespace, family)
    waiting = [pod.metadata.name for pod in live if not pod.spec.node_name]
    report = WorkloadReport(
        name=f"{resource.kind} {namespace}/{name}",
        bound=len(live) - len(waiting),
        waiting=waiting,
        finished=sum(pod.finished for pod in pods),
        cause=cause,
    )
    return Workload(body, report, live[0] if live else None)


async def _with_owners(
    kube: Kube, resources: Sequence[Resource], namespace: str, pods: Sequence[Pod]
) -> list[Object]:
    """Adds all that may stand between a workload and its pods, with one list for each kind."""
    unread = {(each.group, each.kind): each for each in resources if each.kind != "Pod"}
    found: list[Object] = list(pods)
    while kinds := (_GO_BETWEENS | _kinds_above(found)) & unread.keys():
        for resource in map(unread.pop, kinds):
            found += await reader.if_allowed(kube.list(resource.path(namespace), Object)) or ()
    return found


def _kinds_above(objects: Sequence[Object]) -> set[tuple[str, str]]:
    owners = (owner for each in objects for owner in each.metadata.owner_references)
    return {(owner.api_version.rpartition("/")[0], owner.kind) for owner in owners}


def _beneath(uid: str, objects: Sequence[Object]) -> set[str]:
    """The UIDs of an object and of all that it owns, at any remove."""
    owned: dict[str, list[str]] = {}
    for each in objects:
        for owner in each.metadata.owner_references:
            owned.setdefault(owner.uid, []).append(each.metadata.uid)
    family = [uid]
    for member in family:
        family += owned.pop(member, ())
    return set(family)


class _Spec(msgspec.Struct):
    """The fields by which most controllers are told how many pods to run."""

    replicas: int | None = None
    parallelism: int | None = None
    completions: int | None = None
    suspend: bool | None = None


class _Status(msgspec.Struct, rename="camel"):
    """The fields in which most controllers report."""

    conditions: list[Body] | None = None
    succeeded: int = 0
    desired_number_scheduled: int = 0


def _fields(body: Body) -> tuple[_Spec, _Status]:
    try:
        spec = msgspec.convert(body.get("spec", {}), _Spec)
        return spec, msgspec.convert(body.get("status", {}), _Status)
    except msgspec.ValidationError:  # A custom resource may mean something else by these names.
        return _Spec(), _Status()


def _wanted(body: Body) -> int:
    spec, status = _fields(body)
    wanted = spec.replicas or spec.parallelism or status.desired_number_scheduled
    return min(wanted, spec.completions - status.succeeded) if spec.completions else wanted


def _own_cause(body: Body) -> str:
    spec, status = _fields(body)
    for each in status.conditions or ():
        if each.get("type") in _TELLING_CONDITIONS and each.get("status") == "True":
            return f"{each['type']}: {each.get('message') or each.get('reason', '')}".rstrip(": ")
    if spec.suspend:
        return "It is suspended. If Kueue did that, kubectl get workloads says why."
    return "It is scaled to zero." if 0 in (spec.replicas, spec.parallelism) else ""


async def _refusal(kube: Kube, namespace: str, family: Collection[str]) -> str:
    """A Job says only in an event that a quota or a webhook has refused its pod."""
    path = reader.path_of("/api/v1", namespace, "events")
    events = await reader.if_allowed(
        kube.list(path, Body, {"fieldSelector": "reason=FailedCreate"})
    )
    own = (each for each in events or () if each["involvedObject"].get("uid") in family)
    latest = max(own, key=lambda each: each.get("lastTimestamp") or "", default=None)
    return f"FailedCreate: {latest.get('message', '')}" if latest else ""
