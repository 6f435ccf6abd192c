"""Reaches files that only a running container has. Its tenant may have put anything there."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from vgpu_agent.enforcement import cgroups
from vgpu_agent.host import Host
from vgpu_agent.slices.checkpoint import PodContainer


def opened(containers: dict[str, PodContainer], paths: Iterable[str], host: Host) -> Iterator[Path]:
    """Yields a path of ours to each of these files, once, in each container that has a process.

    Each path is valid until the next is yielded. Raises OSError for anything but a plain file.
    """
    seen = set()
    for pid in _first_processes(containers, host):
        for path in paths:
            with contextlib.ExitStack() as descriptors:
                file = _open(host.proc / str(pid) / "root", path, descriptors)
                if not stat.S_ISREG((found := os.fstat(file)).st_mode):
                    raise OSError(f"{path} in the container is no plain file; restart it")
                if (identity := (found.st_dev, found.st_ino)) not in seen:
                    seen.add(identity)
                    yield Path(f"/proc/self/fd/{file}")


def _open(root: Path, path: str, descriptors: contextlib.ExitStack) -> int:
    """Follows no link, since one could lead to the agent's own files."""
    descriptors.callback(os.close, at := os.open(root, os.O_PATH))
    for name in PurePosixPath(path).parts[1:]:
        descriptors.callback(os.close, at := os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=at))
    return at


def _first_processes(containers: dict[str, PodContainer], host: Host) -> Iterable[int]:
    first: dict[tuple[str, str], int] = {}
    pids = sorted(int(each.name) for each in host.proc.glob("[0-9]*")) if containers else ()
    for pid in pids:
        if isinstance(owner := cgroups.owner_of(pid, containers, host), PodContainer):
            first.setdefault((owner.pod.metadata.uid, owner.container), pid)
    return first.values()
