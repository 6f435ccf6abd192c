"""The file from which a container reads its size, since its variables never change."""

import logging
from collections.abc import Container
from pathlib import Path

from vgpu_agent import state
from vgpu_agent.slices.checkpoint import Grant
from vgpu_agent.slices.container_edits import ContainerEdits, Mount

log = logging.getLogger(__name__)

FOLDER_IN_CONTAINER = "/run/vgpu"
FILE = "memory_mib"


class SizeFiles:
    """Keeps a read-only folder for each container that has part of a real GPU."""

    def __init__(self, state_dir: Path, *, are_mounted: bool) -> None:
        self._folders = state_dir / "sizes"
        self._are_mounted = are_mounted

    def edits_for(self, grant: Grant) -> ContainerEdits:
        if not self._has_one(grant):
            return ContainerEdits()
        return ContainerEdits(mounts=(Mount(FOLDER_IN_CONTAINER, str(self._folder_of(grant))),))

    def write(self, *grants: Grant) -> None:
        """The file is written again after a reboot, so it need not reach the disk."""
        for grant in filter(self._has_one, grants):
            folder = self._folder_of(grant)
            sizes = ",".join(str(each.memory_mib) for each in grant.wanted)
            try:
                folder.mkdir(parents=True, exist_ok=True)
                folder.chmod(0o755)
                state.write_atomically(folder / FILE, f"{sizes}\n".encode(), sync=False)
            except OSError as error:  # A full disk must not fail pods.
                log.error("cannot tell %s its size: %s", grant.holder, error)

    def keep_only(self, uids: Container[str]) -> None:
        state.keep_only(self._folders, uids)

    def _has_one(self, grant: Grant) -> bool:
        return self._are_mounted and not grant.whole

    def _folder_of(self, grant: Grant) -> Path:
        return self._folders / grant.uid / grant.name
