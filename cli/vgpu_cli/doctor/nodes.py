"""Checks of the GPU nodes: their agents, enforcement, rival plugins and runtime."""

import asyncio
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vgpu_api import names, text
from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s import objects, quantity, selectors
from vgpu_api.vgpunodes import Enforcement, VGPUNode
from vgpu_cli.doctor import installed
from vgpu_cli.doctor.findings import AGENT_LOG, Finding, error, ok, warning

# What to add to the message of each condition. The agent's message names the cause.
_FIXES = {
    "NVMLUnavailable": "Repair or install the driver.",
    "GPUsSkipped": "Or exclude it in a VGPUProfile.",
    "NotEnforcing": "See docs/enforcement.md.",
    "Conflict": "Finish handing the node over, as in docs/migration.md.",
    "NoRuntime": "Slices still land there. To see whether they get the driver, run: "
    "vgpu doctor --probe NODE",
    "RuntimeNotReady": "The node takes no new slices meanwhile. If this lasts, read the log of "
    "NVIDIA's container toolkit there.",
    "RuntimeLeak": "Change those settings. Or make runc the default, and set "
    "runtimeClassName=nvidia.",
}
_UNCAPPED_FIX = (
    "The node takes no part-GPU slices until that is done. To run on the watchdog alone, set "
    "preload.enabled=false, and driverLimits in no VGPUProfile."
)


class Fleet(NamedTuple):
    """The cluster's GPU nodes, as the checks see them."""

    label: dict[str, str]
    """The labels by which the DaemonSet chooses its nodes."""
    chosen: dict[str, objects.Node]
    """The nodes that should have an agent."""
    vgpunodes: dict[str, VGPUNode]
    left_behind: list[str]
    """The nodes that have a VGPUNode but should have no agent."""


async def survey(kube: Kube) -> Fleet:
    nodes, listed, daemonset = await asyncio.gather(
        kube.list_cached(paths.NODES, objects.Node),
        kube.list_cached(paths.VGPUNODES, VGPUNode),
        installed.agents(kube),
    )
    label = daemonset.pod_spec.get("nodeSelector", {}) if daemonset else {names.ENABLED: "true"}
    # Without the DaemonSet, agents are started by hand, and only their VGPUNodes tell where.
    by_hand = set() if daemonset else {each.key for each in listed}
    chosen = {
        node.key: node
        for node in nodes
        if node.key in by_hand or selectors.matches(selectors.equal_to(label), node.metadata.labels)
    }
    vgpunodes = {each.key: each for each in listed if each.key in chosen}
    return Fleet(label, chosen, vgpunodes, [each.key for each in listed if each.key not in chosen])


def agents(fleet: Fleet) -> Iterator[Finding]:
    troubled = {name for name, each in fleet.vgpunodes.items() if not _takes_slices(each)}
    silent = [
        name
        for name, node in fleet.chosen.items()
        if name not in fleet.vgpunodes
        or fleet.vgpunodes[name].status.agent_unavailable
        or (name not in troubled and not _offers_gpus(node))
    ]
    if not fleet.chosen:
        yield error("No node runs an agent.", label_fix(fleet.label))
    if silent:
        yield error(
            "The agent is not running, or has not registered with the kubelet.",
            f"Check the value agent.kubeletDir, and read its log: {AGENT_LOG}",
            silent,
        )
    yield from _conditions(fleet.vgpunodes, "NVMLUnavailable", error)
    yield from _conditions(fleet.vgpunodes, "GPUsSkipped", warning)
    if sick := [n for n, each in fleet.vgpunodes.items() if any(g.fault for g in each.status.gpus)]:
        fix = "See vgpu status NODE. After a repair, run vgpu clear-fault NODE."
        yield warning("Some GPUs are out of service.", fix, sick)
    if stale := [n for n, each in fleet.vgpunodes.items() if _has_unknown_cordon(each)]:
        fix = "kubectl get vgpunodes shows it. To remove it, run: vgpu uncordon NODE GPU"
        yield warning("A cordon names no GPU, so it keeps no slice away.", fix, stale)
    if fleet.left_behind:
        yield warning(
            "These nodes have a VGPUNode, but no longer the agent's label.",
            "Unless a driver upgrade is under way, run: kubectl delete vgpunode NODE",
            fleet.left_behind,
        )
    if working := fleet.chosen.keys() - troubled - set(silent):
        uncapped = sum(lacks_its_cap(fleet.vgpunodes[name]) for name in working)
        exception = f", {uncapped} for whole GPUs only" if uncapped else ""
        yield ok(f"{text.count(len(working), 'node')} ready for slices{exception}.")
    elif fleet.chosen:
        yield error("No node is ready for slices.", "See: kubectl get vgpunodes -o wide")


def enforcement(fleet: Fleet) -> Iterator[Finding]:
    capping = {name: each for name, each in fleet.vgpunodes.items() if not lacks_its_cap(each)}
    shortfalls = _uncapped(fleet.vgpunodes) + _conditions(capping, "NotEnforcing", warning)
    explained = {name for finding in shortfalls for name in finding.nodes}
    levels = {name: each.status.enforcement for name, each in fleet.vgpunodes.items()}
    yield from shortfalls
    if soft := [n for n in levels if levels[n] == Enforcement.WATCHDOG and n not in explained]:
        yield warning(
            "Only the watchdog holds containers to their slices.",
            "On real GPUs, set preload.enabled=true, or driverLimits: true in a VGPUProfile.",
            soft,
        )
    if capped := sum(each in (Enforcement.DRIVER, Enforcement.PRELOAD) for each in levels.values()):
        yield ok(f"Memory is capped on {text.count(capped, 'node')}.")


def rivals(fleet: Fleet) -> Iterator[Finding]:
    found = _conditions(fleet.vgpunodes, "Conflict", error)
    yield from found or [ok("No agent reports another plugin.")]


def runtime(fleet: Fleet) -> Iterator[Finding]:
    found = [
        *_conditions(fleet.vgpunodes, "NoRuntime", error),
        *_conditions(fleet.vgpunodes, "RuntimeNotReady", warning),
        *_conditions(fleet.vgpunodes, "RuntimeLeak", warning),
    ]
    yield from found or [ok("No agent reports a runtime that is missing or leaks GPUs.")]


def hindrances(vgpunodes: dict[str, VGPUNode]) -> list[Finding]:
    """Returns what the agents report that keeps a part-GPU pod from running."""
    kinds = "NVMLUnavailable", "Conflict", "NoRuntime", "RuntimeNotReady"
    found = [each for kind in kinds for each in _conditions(vgpunodes, kind, error)]
    return found + _uncapped(vgpunodes)


def label_fix(labels: dict[str, str]) -> str:
    pairs = " ".join(f"{key}={value}" for key, value in labels.items())
    return f"Run: kubectl label node NODE {pairs} --overwrite"


def lacks_its_cap(vgpunode: VGPUNode) -> bool:
    """Says whether the node should cap memory but cannot. It then takes only whole GPUs."""
    return vgpunode.status.missing_cap is not None


def _has(vgpunode: VGPUNode, kind: str) -> bool:
    return any(each.type == kind and each.status != "False" for each in vgpunode.status.conditions)


def _has_unknown_cordon(vgpunode: VGPUNode) -> bool:
    return bool(vgpunode.status.unknown(vgpunode.spec.cordoned_gpus))


def _offers_gpus(node: objects.Node) -> bool:
    return quantity.parse(node.status.allocatable.get(names.GPU, 0)) != 0


def _takes_slices(vgpunode: VGPUNode) -> bool:
    if _has(vgpunode, "NoRuntime") or _has(vgpunode, "RuntimeNotReady"):
        return False
    return any(gpu.healthy and gpu.slots for gpu in vgpunode.status.gpus)


def _uncapped(vgpunodes: dict[str, VGPUNode]) -> list[Finding]:
    lacking = {name: each for name, each in vgpunodes.items() if lacks_its_cap(each)}
    return _conditions(lacking, "NotEnforcing", error, _UNCAPPED_FIX)


def _conditions(
    vgpunodes: dict[str, VGPUNode],
    kind: str,
    level: Callable[[str, str, list[str]], Finding],
    fix: str = "",
) -> list[Finding]:
    """Returns one finding for each reason of a condition, in the words of the first such node."""
    fix = fix or _FIXES[kind]
    by_reason: dict[str, Finding] = {}
    for name, vgpunode in vgpunodes.items():
        for each in vgpunode.status.conditions:
            if each.type == kind and each.status != "False":
                by_reason.setdefault(each.reason, level(each.message, fix, [])).nodes.append(name)
    return list(by_reason.values())
