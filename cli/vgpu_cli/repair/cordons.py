"""Edits a VGPUNode's `spec.cordonedGPUs`."""

from collections.abc import Callable, Sequence

from vgpu_api.client import failures
from vgpu_api.client.failures import Failure
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.vgpunodes import GpuStatus, VGPUNode
from vgpu_cli.repair import naming

Say = Callable[[str], None]


async def cordon(
    kube: Kube, node: str, names: Sequence[str], say: Say, *, dry_run: bool = False
) -> list[GpuStatus]:
    """Returns the GPUs. It stores their UUIDs, since a reboot can change an index.

    For a GPU in MIG mode it stores that GPU's, so the cordon outlasts a change of layout.
    """

    def with_them(current: VGPUNode) -> list[str]:
        if not (gpus := naming.gpus(current, names)):
            raise InvalidError(f"{node} lists no GPU; see kubectl get vgpunodes -o wide")
        stored = current.spec.cordoned_gpus
        uuids = (_uuid_for(gpu, [*names, *stored] if names else ()) for gpu in gpus)
        return list(dict.fromkeys([*_naming_none_of(gpus, stored), *uuids]))

    before = await _edit(kube, node, with_them, dry_run=dry_run)
    gpus = naming.gpus(before, names)
    for gpu in gpus:
        already = "already " if gpu.is_among(before.spec.cordoned_gpus) else ""
        say(f"{naming.title(gpu)} of {node} {already}cordoned")
    return gpus


async def uncordon(
    kube: Kube, node: str, names: Sequence[str], say: Say, *, dry_run: bool = False
) -> None:
    """Also removes entries that name no GPU, as that of a card that was replaced."""

    def named(current: VGPUNode) -> tuple[list[GpuStatus], list[str]]:
        stale = current.status.unknown(current.spec.cordoned_gpus)
        if not names:
            return list(current.status.gpus), stale
        others = [name for name in names if name not in stale]
        gpus = naming.gpus(current, others) if others else []
        return gpus, [name for name in stale if name in names]

    def without_them(current: VGPUNode) -> list[str]:
        gpus, stale = named(current)
        return [entry for entry in _without(current, gpus) if entry not in stale]

    before = await _edit(kube, node, without_them, dry_run=dry_run)
    gpus, stale = named(before)
    for gpu in gpus:
        already = "" if gpu.is_among(before.spec.cordoned_gpus) else "already "
        say(f"{naming.title(gpu)} of {node} {already}uncordoned")
    for entry in stale:
        say(f"{entry} of {node} uncordoned; it named no GPU")


def _uuid_for(gpu: GpuStatus, names: Sequence[str]) -> str:
    is_by_parent = not names or any(map(gpu.is_part_of, names))
    return gpu.mig.parent if gpu.mig and gpu.mig.parent and is_by_parent else gpu.uuid


def _naming_none_of(gpus: list[GpuStatus], entries: Sequence[str]) -> list[str]:
    return [entry for entry in entries if not any(gpu.is_among([entry]) for gpu in gpus)]


def _without(node: VGPUNode, gpus: list[GpuStatus]) -> list[str]:
    """The other instances of a cordoned GPU stay cordoned, each under its own name."""
    entries = node.spec.cordoned_gpus
    kept = _naming_none_of(gpus, entries)
    others = (gpu for gpu in node.status.gpus if gpu not in gpus and gpu.is_among(entries))
    return kept + [gpu.uuid for gpu in others if not gpu.is_among(kept)]


async def _edit(
    kube: Kube, node: str, wanted: Callable[[VGPUNode], list[str]], *, dry_run: bool
) -> VGPUNode:
    """Returns the VGPUNode as it was. Another administrator's edit meanwhile is not lost."""

    async def attempt() -> VGPUNode:
        current = await naming.vgpunode(kube, node)
        entries = wanted(current)
        if not dry_run and set(entries) != set(current.spec.cordoned_gpus):
            version = {"resourceVersion": current.metadata.resource_version}
            patch = {"metadata": version, "spec": {"cordonedGPUs": entries}}
            await kube.patch(naming.path_of(node), patch)
        return current

    return await failures.retry(attempt, lambda error: error.failure is Failure.CONFLICT)
