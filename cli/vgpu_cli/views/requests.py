"""What the webhook makes of each pod in some manifests."""

from collections.abc import Collection, Iterator

import msgspec

from vgpu_api import names, text
from vgpu_api.asks import Ask
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods
from vgpu_cli import manifests
from vgpu_cli.check import controllers, drafts, signs
from vgpu_cli.check.drafts import Draft
from vgpu_cli.check.files import Manifest
from vgpu_cli.check.surroundings import Surroundings
from vgpu_cli.views import printing
from vgpu_cli.views.printing import Report
from vgpu_operator.core.model.pods import PendingPod
from vgpu_operator.core.model.reasons import Diagnosis
from vgpu_operator.parsing import declarations, groups, topologies
from vgpu_operator.parsing import pods as parse_pods
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.parsing.owners import Chain


class ContainerRequest(Report, kw_only=True):
    """What one container asks of each GPU. Memory is either in MiB or in percent."""

    name: str
    gpus: int = 0
    memory_mib: int | None = msgspec.field(default=None, name="memoryMiB")
    memory_percent: int | None = None
    cores: int = 0


class PodRequest(Report, kw_only=True):
    """What one pod or pod template would get, or why it would be refused."""

    file: str
    object: str
    refusal: str = ""
    scheduler: str = ""
    queue: str = ""
    gang: str = ""
    gang_min: int | None = None
    priority_class: str = ""
    priority: int | None = None  # None where its class is not among the inputs.
    containers: list[ContainerRequest] = []
    placement: dict[str, str] = {}
    warnings: list[str] = []


class NotJudged(Report, kw_only=True):
    """An object whose pods may get GPUs that the report does not show."""

    file: str
    object: str
    reason: str


class Check(Report, kw_only=True):
    """All that `vgpu check` prints."""

    pods: list[PodRequest]
    errors: list[str]
    not_judged: list[NotJudged] = []


def check(
    inputs: list[Manifest],
    errors: list[str],
    dialects: DialectOptions,
    schedulers: Collection[str],
    namespace: str = "default",
) -> Check:
    found, doubts = drafts.in_all(inputs)
    around = Surroundings(inputs, found, namespace, dialects)
    return Check(
        pods=[_of_draft(each, around, dialects, schedulers) for each in found],
        errors=errors + around.errors,
        not_judged=[NotJudged(file=d.source.file, object=d.title, reason=d.reason) for d in doubts],
    )


def _of_draft(
    draft: Draft, around: Surroundings, dialects: DialectOptions, schedulers: Collection[str]
) -> PodRequest:
    try:
        return _judge(draft, around, dialects, schedulers)
    except (InvalidError, msgspec.ValidationError) as error:
        why = manifests.invalid(error) if isinstance(error, msgspec.ValidationError) else error
        return PodRequest(file=draft.source.file, object=draft.title, refusal=str(why))


def _judge(
    draft: Draft, around: Surroundings, dialects: DialectOptions, schedulers: Collection[str]
) -> PodRequest:
    report = PodRequest(file=draft.source.file, object=draft.title)
    draft.check_fields()
    owners = around.complete(draft)
    written = msgspec.convert(draft.body, pods.Pod)
    report.warnings = manifests.admit(draft.body, dialects, schedulers, around.claims)
    pod = msgspec.convert(draft.body, pods.Pod)
    report.scheduler = pod.spec.scheduler_name or names.DEFAULT_SCHEDULER
    report.priority_class = pod.spec.priority_class_name
    if "priority" in draft.body["spec"] or not report.priority_class:
        report.priority = pod.spec.priority
    asks: Collection[Ask] = ()
    if report.scheduler in schedulers:
        # The webhook lets a pod in that has an unsupported field, but it would never run.
        read = owners if declarations.owner_to_read(pod) else ()
        pending = parse_pods.waiting(pod, read)
        claimed = around.claims.claimed_by(pod)
        if claimed and claimed.unsupported:
            raise InvalidError(claimed.unsupported)
        asks = [*pending.shape.asks, *(claimed.asks.values() if claimed else ())]
        if pool := pending.shape.gpu_rules.pool:
            report.placement[names.POOL] = pool
        _add_standing(report, pending, around)
        report.warnings += () if read or pending.membership.topology else _unread_levels(owners)
        if not report.gang and controllers.may_make_a_group(draft.source):
            report.warnings.append(
                "if its controller runs with gang scheduling, a PodGroup gives it another gang, "
                "queue and priority than these"
            )
        if not owners and (owner := declarations.owner_to_read(pod)):
            report.warnings.append(
                f"its {owner.kind} {owner.name} may change its gang, queue or priority; add that "
                "to the inputs"
            )
    if report.scheduler not in (names.DEFAULT_SCHEDULER, *schedulers) and not report.warnings:
        report.warnings.append(f"it is left to {report.scheduler}, and gets nothing from vgpu")
    by_name = {ask.container: _request(ask) for ask in asks}
    report.containers = [
        by_name.get(each.name) or ContainerRequest(name=each.name)
        for each in pod.spec.all_containers
    ]
    if not any("is left to" in each for each in report.warnings):
        report.warnings += _not_assigned(pod, by_name)
    report.warnings += around.kueue.warnings(draft, written, by_name)
    if draft.bare_request:
        report.warnings.append(
            f"it has no pod template, so only {draft.bare_request} was judged, and not what its "
            "controller adds: labels, annotations, a scheduler and other containers"
        )
    report.placement |= {
        key: value
        for key, value in pod.metadata.annotations.items()
        if key.startswith(names.PREFIX) and key != names.ASKED
    }
    return report


def _add_standing(report: PodRequest, pod: PendingPod, around: Surroundings) -> None:
    standing, membership = around.view.standing_of(pod), pod.membership
    if standing.group_problem:
        raise InvalidError(f"{membership.group}: {standing.group_problem}")
    if isinstance(topology := standing.topology, Diagnosis):
        raise InvalidError(topology.message)
    if topology:
        report.placement = topologies.in_our_words(topology)
    remarks = groups.warning(around.group(membership.group)), topology.caveat if topology else ""
    for remark in remarks:
        report.warnings += [] if remark in " ".join(report.warnings) else [remark]
    refusal = around.view.queue_refusal(membership, pod.namespace)
    if standing.queue in around.view.queues.declared:
        if refusal:
            raise InvalidError(refusal)
        report.warnings += [standing.queue_problem.message] if standing.queue_problem else ()
    elif (
        refusal or around.has_queues
    ):  # The cluster may have that queue, and it may let the pod in.
        report.warnings.append(refusal or f"no VGPUQueue {standing.queue} is among the inputs")
    report.queue, report.gang = standing.queue, standing.gang.partition("/")[2]
    report.gang_min = standing.gang_min or None
    if named := around.class_of_group(membership.group) or "".join(membership.priority_classes[:1]):
        report.priority_class = named
        report.priority = standing.priority if named in around.classes else None
    elif report.priority is not None:
        report.priority = standing.priority


def _unread_levels(owners: Chain) -> Iterator[str]:
    for owner in owners:
        for key in sorted(topologies.KEYS.intersection(owner.keys)):
            yield f"annotation {key} has no effect on a {owner.kind}; put it in the pod template"


def _not_assigned(pod: pods.Pod, served: Collection[str]) -> Iterator[str]:
    for container in pod.spec.all_containers:
        for name, amount in container.requests.items() if container.name not in served else ():
            if signs.is_resource(name) and str(amount) != "0":
                yield f"container {container.name} asks for {name}, and gets nothing from vgpu"


def _request(ask: Ask) -> ContainerRequest:
    return ContainerRequest(
        name=ask.container,
        gpus=ask.gpus,
        memory_mib=ask.memory_mib or None,
        memory_percent=ask.memory_percent or None,
        cores=ask.cores,
    )


def draw(check: Check) -> Iterator[str]:
    rows = [row for pod in check.pods for row in _rows(pod)]
    if rows:
        slices = ("OBJECT", "CONTAINER", "GPUS", "MEMORY EACH", "CORES EACH")
        yield from printing.table([(*slices, "QUEUE", "GANG", "PRIORITY", "PLACEMENT"), *rows])
    for pod in check.pods:
        remarks = [("warning", warning) for warning in pod.warnings]
        for level, remark in [("refused", pod.refusal)] if pod.refusal else remarks:
            yield text.printable(f"{level}: {pod.file}: {pod.object}: {remark}")
    for each in check.not_judged:
        yield text.printable(f"not judged: {each.file}: {each.object}: {each.reason}")
    yield from (text.printable(f"error: {' '.join(error.split())}") for error in check.errors)
    if not (check.pods or check.errors or check.not_judged):
        yield "No pod, pod template or request for GPUs was found."


def _rows(pod: PodRequest) -> Iterator[tuple[str, ...]]:
    rules = (item for item in pod.placement.items() if item[0] != names.GANG_MIN)
    placement = " ".join(f"{key.removeprefix(names.PREFIX)}={value}" for key, value in rules)
    value = "?" if pod.priority is None else str(pod.priority)
    standing = (
        pod.queue or "-",
        f"{pod.gang}({pod.gang_min or '?'})" if pod.gang else "-",
        f"{pod.priority_class}({value})" if pod.priority_class else value,
    )
    for each in pod.containers:
        memory = f"{each.memory_mib} MiB" if each.memory_mib else f"{each.memory_percent}%"
        amounts = (memory, str(each.cores)) if each.gpus else ("-", "-")
        yield (
            pod.object,
            each.name,
            str(each.gpus),
            *amounts,
            *standing,
            placement if each.gpus else "",
        )
