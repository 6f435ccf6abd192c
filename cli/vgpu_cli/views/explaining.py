"""Finds what `vgpu explain` was asked about, and says what its user may know of that."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_cli.check.drafts import in_all
from vgpu_cli.check.files import Manifest
from vgpu_cli.views import discovery, drafts, queue_use, reader, tenant, verdicts, workloads
from vgpu_cli.views.reader import Reader
from vgpu_cli.views.snapshot import Snapshot
from vgpu_cli.views.verdicts import Explanation
from vgpu_cli.views.workloads import Workload
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing import pods as parse_pods
from vgpu_operator.watch.event_handlers import EventHandlers

Directory = dict[tuple[str, str], str]
"""By namespace and the name that was asked for, a pod's name."""

_POD = ("", "po", "pod", "pods")
_NEVER_IN_LINE = (Code.NEVER_FITS, Code.VOLUME_NOT_READY, Code.CLAIM_NOT_READY)


class Subject(NamedTuple):
    """A pod, a gang or a workload, by its name."""

    kind: str
    namespace: str
    name: str
    workload: Workload | None = None


async def subject_of(kube: Reader, given: str, namespace: str) -> Subject:
    """Takes KIND/NAME as kubectl does, gang/NAME, and NAMESPACE/NAME as our log writes it."""
    prefix, _, name = given.rpartition("/")
    if not name:
        raise InvalidError(f"{given} has no name; write POD, or KIND/NAME as in deploy/web")
    if prefix.lower() in (*_POD, "gang"):
        return Subject("gang" if prefix.lower() == "gang" else "pod", namespace, name)
    # A namespace may be called jobs, so its pod comes first.
    if not await reader.if_allowed(_pod(kube, prefix, name)):
        resources = await discovery.resources(kube)
        if resource := next((each for each in resources if each.is_called(prefix)), None):
            workload = await workloads.read(kube, resources, resource, namespace, name)
            return Subject(resource.kind, namespace, name, workload)
    return Subject("pod", prefix, name)


async def explain(
    kube: Reader, cluster: Snapshot, subject: Subject, *, everywhere: bool
) -> list[Explanation]:
    if subject.workload:
        return [_of_workload(cluster, subject.workload)]
    kind, namespace, name, _ = subject
    known = _first_of_gangs(cluster.handlers) if kind == "gang" else _pods_in(cluster.handlers)
    homes = [home for home, each in known if each == name] if everywhere else [namespace]
    found: list[Pod] = []
    for home in sorted(homes):
        if pod := known.get((home, name), name if kind == "pod" else ""):
            found += filter(None, [await _pod(kube, home, pod)])
    if not found:
        where = "any namespace" if everywhere else f"namespace {namespace}; choose one with -n"
        raise InvalidError(f"there is no {kind} {name} in {where}")
    return [_of_pod(cluster, pod) for pod in found]


async def _pod(kube: Reader, namespace: str, name: str) -> Pod | None:
    return await kube.find(reader.path_of("/api/v1", namespace, "pods", name), Pod)


def _of_pod(cluster: Snapshot, pod: Pod) -> Explanation:
    handlers, view, uid = cluster.handlers, cluster.handlers.planner.view, pod.metadata.uid
    if cluster.is_whole:
        [report] = verdicts.of_pods(cluster, [pod])
        if view.is_queued(uid) and report.result not in _NEVER_IN_LINE:
            report.ahead = view.requests_ahead_of(uid)
        _add_evictions(report, handlers, uid)
    else:
        report = tenant.explain(cluster, pod)
    if queue := _queue_of(handlers, pod):
        report.queue, report.use = queue, queue_use.of(cluster, [queue])
    return report


def _queue_of(handlers: EventHandlers, pod: Pod) -> str:
    view, uid = handlers.planner.view, pod.metadata.uid
    if view.is_placed(uid):
        return view.queue_charged_for(view.allocations[uid])
    if pending := handlers.pending.get(uid):
        with contextlib.suppress(InvalidError):
            return view.queue_of(pending.pod or parse_pods.waiting(pod))
    return ""


def _add_evictions(report: Explanation, handlers: EventHandlers, uid: str) -> None:
    """The records have all the victims, also those that are on their way out by now."""
    held = [(each.subject, each.record) for each in handlers.pending.values() if each.record]
    report.evicted_for = min((pod.key for pod, record in held if uid in record.victims), default="")
    if report.result == Code.WAITING_FOR_VICTIMS:
        plans = {record.plan for pod, record in held if pod.uid == uid}
        uids = (each for _, record in held if record.plan in plans for each in record.victims)
        victims = filter(None, map(handlers.planner.view.allocations.get, uids))
        report.victims, report.withheld = sorted(each.key for each in victims), ""


def _of_workload(cluster: Snapshot, workload: Workload) -> Explanation:
    if workload.speaker:
        report = _of_pod(cluster, workload.speaker)
    else:
        report = min(_templates(cluster, workload), key=lambda each: each.result == "NotOurs")
        report = msgspec.structs.replace(report, pod="", result="NoPods")
    report.workload = workload.report
    return report


def _templates(cluster: Snapshot, workload: Workload) -> Iterator[Explanation]:
    """What would become of its pods, if it made them."""
    written, _ = in_all([Manifest("", workload.body)])
    judged = (
        drafts.explain(cluster, written) if cluster.is_whole else drafts.refused(cluster, written)
    )
    for report in judged:
        report.message = f"It has no pod. One from its template: {report.message}"
        yield report
    yield Explanation(pod="", result="NotOurs", message="It has no pod.")


def _pods_in(handlers: EventHandlers) -> Directory:
    waiting = ((each.subject.namespace, each.subject.name) for each in handlers.pending.values())
    placed = ((each.namespace, each.name) for each in handlers.planner.view.allocations.values())
    return {(home, name): name for home, name in (*waiting, *placed)}


def _first_of_gangs(handlers: EventHandlers) -> Directory:
    """Picks a pod to speak for each gang: one that waits, if any does."""
    members = (each for gang in handlers.planner.view.gangs.values() for each in gang.values())
    placed = sorted(members, key=lambda each: each.name)
    pods = (each.pod for each in handlers.pending.values() if each.pod)
    waiting = sorted(pods, key=lambda pod: pod.order_in_gang)
    firsts: Directory = {}
    for gang, name in ((p.membership.gang, p.name) for group in (waiting, placed) for p in group):
        home, _, gang = gang.partition("/")
        for known_as in gang, gang.partition("@")[0]:  # What follows @ tells its runs apart.
            firsts.setdefault((home, known_as), name)
    return firsts
