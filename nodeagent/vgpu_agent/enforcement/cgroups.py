"""Ties processes to containers, for cgroup v1 and v2, containerd and CRI-O, and both drivers.

Their paths all differ, but each holds the container's ID, which the pod's status has too.
"""

import re
from collections.abc import Iterable
from typing import NamedTuple

from vgpu_agent.host import Host
from vgpu_agent.slices.checkpoint import PodContainer
from vgpu_api.k8s.pods import Pod

_CONTAINER_ID = re.compile(r"(?<!conmon-)(?<![0-9a-f])[0-9a-f]{64}(?![0-9a-f])")
_KUBERNETES = re.compile(r"kubepods|k8s\.io|cri-containerd|crio-")
_ROOT = "/sys/fs/cgroup"


class UnknownOwner(NamedTuple):
    """A process in no known container."""

    is_foreign: bool  # False where it has ended, or its container may be too new to be known.


def owners_by_id(pods: Iterable[Pod]) -> dict[str, PodContainer]:
    return {
        status.runtime_id: PodContainer(pod, status.name)
        for pod in pods
        for status in pod.status.containers
        if status.container_id
    }


def containers_of(users: Iterable[PodContainer]) -> dict[str, PodContainer]:
    """By ID, those of the named containers that have been started."""
    return {
        status.runtime_id: user
        for user in users
        for status in user.pod.status.containers
        if status.container_id and status.name == user.container
    }


def owner_of(pid: int, owners: dict[str, PodContainer], host: Host) -> PodContainer | UnknownOwner:
    try:
        paths = (host.proc / str(pid) / "cgroup").read_text(errors="replace")
    except OSError:
        return UnknownOwner(is_foreign=False)
    # The outermost counts: a container can make cgroups below its own, under any name.
    if (found := _CONTAINER_ID.search(paths)) and found[0] in owners:
        return owners[found[0]]
    return UnknownOwner(is_foreign=not _KUBERNETES.search(paths))


def is_unified(host: Host) -> bool:
    return host.path(f"{_ROOT}/cgroup.controllers").exists()


def of_containers(uid: str, host: Host) -> dict[str, str]:
    """On cgroup v2, the host's path to each of a pod's containers, by ID."""
    root = host.path(_ROOT)
    pod = f"*pod{uid.replace('-', '[-_]')}*"
    tops = [*root.glob("*kubepods*"), *root.glob("*/*kubepods*")]  # --cgroup-root adds a level.
    leaves = (leaf for top in tops for depth in ("", "*/") for leaf in top.glob(f"{depth}{pod}/*"))
    return {
        match[0]: f"{_ROOT}/{leaf.relative_to(root)}"
        for leaf in leaves
        if (match := _CONTAINER_ID.search(leaf.name))
    }
