"""HAMi-core's library, preloaded into containers that have part of a GPU.

Each version of the library has a file of its own, so a running container's copy never changes.
"""

import hashlib
import logging
import shutil
from collections.abc import Collection
from pathlib import Path

from vgpu_agent import state
from vgpu_agent.kubelet.grants import Grant
from vgpu_protos import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

_LIBRARY_IN_CONTAINER = "/usr/local/vgpu/libvgpu.so"
_CACHE_IN_CONTAINER = "/usr/local/vgpu/cache"
_ELF = b"\x7fELF"


class Preload:
    """`state_dir` must have the same path on the host as in the agent's container."""

    def __init__(self, state_dir: Path) -> None:
        self.delivered = state_dir / "delivered" / "libvgpu.so"
        """Where the installer puts the library, by renaming a finished copy."""
        self.library = ""
        """The file name of the version for new containers. Empty where there is none."""
        self._libraries = state_dir / "libraries"
        self._caches = state_dir / "containers"
        self._lock = state_dir / "vgpulock"
        self._list = state_dir / "ld.so.preload"
        self._stamp: tuple[int, int] | None = None

    def refresh(self) -> None:
        try:
            found = self.delivered.stat()
            stamp = found.st_ino, found.st_mtime_ns
            if stamp != self._stamp or not (self._libraries / self.library).exists():
                self.library, self._stamp = self._adopt(self.delivered.read_bytes()), stamp
        except OSError:
            self.library, self._stamp = "", None

    def add_to(self, response: pb.ContainerAllocateResponse, grant: Grant) -> None:
        self.prepare(grant)
        for position, held in enumerate(grant.slices):
            # With "Mi" the library would read bytes.
            response.envs[f"CUDA_DEVICE_MEMORY_LIMIT_{position}"] = f"{held.memory_mib}m"
        response.envs["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # The order of the limits above.
        response.envs["CUDA_DEVICE_SM_LIMIT"] = str(grant.slices[0].cores)
        response.envs["CUDA_DEVICE_MEMORY_SHARED_CACHE"] = f"{_CACHE_IN_CONTAINER}/usage"
        for inside, outside, read_only in (
            (_LIBRARY_IN_CONTAINER, self._libraries / grant.library, True),
            ("/etc/ld.so.preload", self._list, True),
            (_CACHE_IN_CONTAINER, self._cache_of(grant), False),
            ("/tmp/vgpulock", self._lock, False),
        ):
            response.mounts.add(container_path=inside, host_path=str(outside), read_only=read_only)

    def prepare(self, *grants: Grant) -> None:
        """The kubelet replays our answer after a reboot, so its paths must be there again."""
        for grant in grants:
            if grant.library:
                try:
                    self._make_paths(grant)
                except OSError as error:  # The kubelet calls again before it starts the container.
                    log.error("cannot make the files that %s mounts: %s", grant.pod, error)

    def _make_paths(self, grant: Grant) -> None:
        for folder in self._cache_of(grant), self._lock:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)  # The container may run as anyone.
        self._caches.chmod(0o700)
        for path in self._list, self._libraries / grant.library:
            if path.is_dir():  # What a runtime makes of a mount whose source is missing.
                shutil.rmtree(path)
        if not self._list.is_file():
            state.write_atomically(self._list, f"{_LIBRARY_IN_CONTAINER}\n".encode())
        if not (missing := self._libraries / grant.library).is_file() and self.library:
            missing.hardlink_to(self._libraries / self.library)

    def clean_up(self, grants: Collection[Grant]) -> None:
        pods = {grant.uid for grant in grants}
        for folder in self._caches.glob("*"):
            if folder.name not in pods:
                shutil.rmtree(folder, ignore_errors=True)
        in_use = {self.library, *(grant.library for grant in grants)}
        for library in self._libraries.glob("*.so"):
            if library.name not in in_use:
                shutil.rmtree(library) if library.is_dir() else library.unlink()

    def _cache_of(self, grant: Grant) -> Path:
        return self._caches / grant.uid / grant.container

    def _adopt(self, content: bytes) -> str:
        """The loader only warns of a file that is no library, and the limit would be gone."""
        if not content.startswith(_ELF):
            return ""
        path = self._libraries / f"libvgpu-{hashlib.sha256(content).hexdigest()[:16]}.so"
        if not path.exists():
            self._libraries.mkdir(exist_ok=True)
            state.write_atomically(path, content)
        return path.name
