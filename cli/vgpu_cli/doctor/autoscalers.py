"""Checks that a node autoscaler can make sense of our nodes and pods."""

from collections.abc import AsyncIterator, Awaitable, Iterator

from vgpu_api import autoscaling, names, text
from vgpu_api.autoscaling import Autoscaler, Autoscaling, NodeTemplate
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Body, Node, Object
from vgpu_api.vgpunodes import VGPUNode
from vgpu_cli.doctor import installed
from vgpu_cli.doctor.findings import Finding, error, ok, warning
from vgpu_cli.doctor.nodes import Fleet
from vgpu_operator.parsing.dialects import options

_TITLES = {Autoscaler.CLUSTER_AUTOSCALER: "Cluster Autoscaler", Autoscaler.KARPENTER: "Karpenter"}
_ADD_A_TEMPLATE = "Run vgpu node-template NODE, and see docs/autoscalers.md."

# Cluster Autoscaler takes a node with its cloud's label, and none of these, to lack its driver.
_GPU_LABELS = (
    "k8s.amazonaws.com/accelerator",
    "cloud.google.com/gke-accelerator",
    "kubernetes.azure.com/accelerator",
    "cluster-api/accelerator",
)
_GPU_RESOURCES = ("nvidia.com/gpu", "amd.com/gpu", "habana.ai/gaudi", "microsoft.com/directx")


async def check(kube: Kube, survey: Awaitable[Fleet]) -> AsyncIterator[Finding]:
    fleet, found = await survey, await _autoscalers(kube)
    agents = await installed.agents(kube)
    operator = agents and await installed.operator(kube, agents.namespace)
    settings = autoscaling.parse(_last(operator, "--autoscaling"))
    findings = [*_of_settings(settings, found, fleet)] if operator else []
    if Autoscaler.CLUSTER_AUTOSCALER in found:
        findings += [*_taken_for_broken(fleet), *_of_flags(await _flags(kube), settings)]
    if settings:
        findings += _of_templates(settings, fleet)
    keeps_foreign = not options.parse(_last(operator, "--dialects")).remove_foreign_resources
    if found and keeps_foreign and await _adopts(kube):
        findings.append(_of_adopted_pods(_TITLES[found[0]], settings))
    if settings and not findings:
        templates = text.count(len(settings.node_templates), "node template")
        findings.append(ok(f"{_TITLES[settings.autoscaler]} is steered, with {templates}."))
    for finding in findings:
        yield finding


def _of_settings(settings: Autoscaling, found: list[Autoscaler], fleet: Fleet) -> Iterator[Finding]:
    if found and not settings:
        yield warning(
            f"{_TITLES[found[0]]} judges GPU nodes by their totals. It may add one that cannot "
            "help, or remove one whose slices fit nowhere else.",
            f"If it scales the GPU nodes, set autoscaling.nodeTemplates. {_ADD_A_TEMPLATE}",
        )
    elif found and settings.autoscaler not in found:
        yield error(
            f"The operator speaks to {_TITLES[settings.autoscaler]}, but {_TITLES[found[0]]} runs.",
            f"Set autoscaling.autoscaler={found[0]}.",
        )
    if not settings and (marked := [n for n, node in fleet.chosen.items() if _is_marked(node)]):
        keys = " ".join(f"{k}-" for k in (autoscaling.KEPT, *_keeping_annotations(fleet, marked)))
        yield warning(
            "Autoscaling is off, so nothing lifts its marks. Such a node is never removed, or is "
            "taken to be broken.",
            f"Set autoscaling.nodeTemplates, or run: kubectl annotate node NODE {keys}; "
            f"kubectl taint node NODE {autoscaling.STARTING.key}- {autoscaling.SPARE.key}-",
            marked,
        )


def _taken_for_broken(fleet: Fleet) -> Iterator[Finding]:
    lacking = [node for node in fleet.chosen.values() if not _has_gpu_resource(node)]
    for label in _GPU_LABELS:
        if nodes := [node.key for node in lacking if label in node.metadata.labels]:
            yield error(
                f"Cluster Autoscaler takes a node with the label {label} and no nvidia.com/gpu "
                "for broken. It adds others in its place, and with many it stops altogether.",
                f"Take the label out of the node group and its tags, and run: kubectl label node "
                f"NODE {label}-. Where the cloud insists on it, use Karpenter or fixed groups.",
                nodes,
            )
    if stuck := [name for name, node in fleet.chosen.items() if _has_others_startup_taint(node)]:
        yield warning(
            "Cluster Autoscaler takes a node for broken while it has a startup taint, and the "
            f"operator lifts only {autoscaling.STARTING.key}.",
            "Unless another program lifts that taint soon, take it out of the node group.",
            stuck,
        )


def _of_flags(flags: dict[str, list[str]], settings: Autoscaling) -> Iterator[Finding]:
    if names.SCHEDULER in flags.get("--bypassed-scheduler-names", ()):
        yield error(
            "Cluster Autoscaler adds nodes for our pods before they are judged, also for those "
            "that only wait for their queue.",
            f"Take {names.SCHEDULER} out of its --bypassed-scheduler-names.",
        )
    needed = [names.SCHEDULER, *([autoscaling.STAND_INS] if settings else [])]
    allowed = flags.get("--allowed-scheduler-names") or needed
    if missing := [each for each in needed if each not in allowed]:
        yield error(
            "Cluster Autoscaler ignores our pods, so it may add no node, or remove a busy one.",
            f"Add {','.join(missing)} to its --allowed-scheduler-names.",
        )


def _of_templates(settings: Autoscaling, fleet: Fleet) -> Iterator[Finding]:
    templates = {each.name: each for each in settings.node_templates}
    wrong: dict[str, list[str]] = {}
    unlabelled = []
    for key, vgpunode in fleet.vgpunodes.items():
        name = fleet.chosen[key].metadata.labels.get(autoscaling.TEMPLATE)
        if name is None and any(_is_true_of(each, vgpunode) for each in templates.values()):
            unlabelled.append(key)
        elif name and vgpunode.status.gpus and not _is_true_of(templates.get(name), vgpunode):
            wrong.setdefault(name, []).append(key)
    for name, nodes in wrong.items():
        yield warning(
            f"No template named {name} has the GPUs that its nodes report, so the wrong node or "
            "none may come.",
            f"Put what vgpu node-template {nodes[0]} --for chart prints into the chart's values.",
            nodes,
        )
    if unlabelled:
        yield warning(
            f"A node with a template's GPUs lacks the label {autoscaling.TEMPLATE}. Nothing keeps "
            "it from being removed, and its group may get no more nodes.",
            f"If it is autoscaled, label it and its group. {_ADD_A_TEMPLATE}",
            unlabelled,
        )


def _of_adopted_pods(title: str, settings: Autoscaling) -> Finding:
    does = "removes no node that runs" if settings else "adds none of our nodes for"
    return warning(
        f"{title} {does} an adopted pod, which keeps resources such as nvidia.com/gpu that our "
        "nodes lack.",
        "If it scales the GPU nodes, set dialects.removeForeignResources=true. A LimitRange then "
        "no longer sees those resources: see docs/autoscalers.md.",
    )


def _is_true_of(template: NodeTemplate | None, node: VGPUNode) -> bool:
    """Drivers keep back a little more or less memory, so a percent either way is no difference."""
    gpus = node.status.gpus
    if not (template and template.describes([gpu.model for gpu in gpus], node.status.pool)):
        return False
    sizes = ((gpu.max_slice_mib or gpu.memory_mib) + gpu.foreign_mib for gpu in gpus)
    return all(abs(size - template.size_mib) <= template.size_mib / 100 for size in sizes)


def _has_gpu_resource(node: Node) -> bool:
    return any(quantity.parse(node.status.allocatable.get(name, 0)) for name in _GPU_RESOURCES)


def _has_others_startup_taint(node: Node) -> bool:
    prefixes = tuple(f"{k}-taint.cluster-autoscaler.kubernetes.io/" for k in ("startup", "ignore"))
    keys = (each.key for each in node.spec.taints if each.key != autoscaling.STARTING.key)
    return any(key.startswith(prefixes) for key in keys)


def _is_marked(node: Node) -> bool:
    ours = autoscaling.STARTING.key, autoscaling.SPARE.key
    is_kept = autoscaling.KEPT in node.metadata.annotations
    return is_kept or any(each.key in ours for each in node.spec.taints)


def _keeping_annotations(fleet: Fleet, nodes: list[str]) -> list[str]:
    present = {key for name in nodes for key in fleet.chosen[name].metadata.annotations}
    return [each.keeping_annotation for each in Autoscaler if each.keeping_annotation in present]


def _last(operator: installed.Workload | None, flag: str) -> str:
    return ["", *(operator.flag(flag) if operator else ())][-1]


async def _adopts(kube: Kube) -> bool:
    configuration = await kube.find(f"{paths.WEBHOOKS}/{names.WEBHOOK}", Body) or {}
    return any(each["name"] == "adopt.vgpu.io" for each in configuration.get("webhooks", ()))


async def _autoscalers(kube: Kube) -> list[Autoscaler]:
    """A cloud can run either out of sight, so this looks for their objects and not their pods."""
    signs = {
        Autoscaler.KARPENTER: await kube.find(f"{paths.CRDS}/nodepools.karpenter.sh", Object),
        Autoscaler.CLUSTER_AUTOSCALER: await _status_maps(kube),
    }
    return [autoscaler for autoscaler, sign in signs.items() if sign]


async def _status_maps(kube: Kube) -> list[Object]:
    named = {"fieldSelector": "metadata.name=cluster-autoscaler-status"}
    return await kube.list_cached("/api/v1/configmaps", Object, named)


async def _flags(kube: Kube) -> dict[str, list[str]]:
    """Those of Cluster Autoscaler, where it runs in sight: beside its status ConfigMap."""
    flags: dict[str, list[str]] = {}
    for status in await _status_maps(kube):
        path = f"/apis/apps/v1/namespaces/{status.metadata.namespace}/deployments"
        for deployment in await kube.list(path, Body):
            for container in deployment["spec"]["template"]["spec"]["containers"]:
                if "cluster-autoscaler" in container["image"]:
                    for word in (*container.get("command", ()), *container.get("args", ())):
                        flag, _, values = word.partition("=")
                        flags.setdefault(flag, []).extend(filter(None, values.split(",")))
    return flags
