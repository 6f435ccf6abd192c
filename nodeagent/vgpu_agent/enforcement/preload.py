"""HAMi-core's library, preloaded into containers that have part of a GPU.

Each version of the library has a file of its own, so a running container's copy never changes.
"""

import hashlib
import logging
import posixpath
import shutil
from collections.abc import Collection
from pathlib import Path

from vgpu_agent import state
from vgpu_agent.enforcement import shared_region, side_effects
from vgpu_agent.host import GKE_DRIVER_IN_CONTAINER
from vgpu_agent.kubelet.grants import Grant
from vgpu_api import variables
from vgpu_protos import deviceplugin_pb2 as pb

log = logging.getLogger(__name__)

# The second is where the library looks if no variable tells it.
_REGIONS_IN_CONTAINER = (variables.SHARED_REGION_PATH, "/tmp/cudevshr.cache")
_PRELOADED = (variables.LIBRARY_PATH,)
# On GKE only LD_LIBRARY_PATH leads to the driver, and many images and all SSH sessions lack it.
_PRELOADED_ON_GKE = (
    *_PRELOADED,
    *(f"{GKE_DRIVER_IN_CONTAINER}/lib64/{name}" for name in ("libcuda.so.1", "libnvidia-ml.so.1")),
)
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
        self._gke_list = state_dir / "ld.so.preload.gke"
        self._stamp: tuple[int, int] | None = None
        self._seedable: dict[str, bool] = {}

    def refresh(self) -> None:
        try:
            found = self.delivered.stat()
            stamp = found.st_ino, found.st_mtime_ns
            if stamp != self._stamp or not (self._libraries / self.library).exists():
                self.library, self._stamp = self._adopt(self.delivered.read_bytes()), stamp
        except OSError:
            self.library, self._stamp = "", None

    @property
    def is_known(self) -> bool:
        """Whether the version for new containers has the layout that we can seed."""
        return self._can_seed_for(self.library)

    def add_to(self, response: pb.ContainerAllocateResponse, grant: Grant) -> None:
        self.prepare(grant)
        response.envs.update(variables.of_library(grant.slices))
        # The file is mounted alone. Given its folder, a tenant could swap it for a link to one of
        # the host's files, which the runtime would mount at the next start.
        if self._can_seed_for(grant.library):
            shared = dict.fromkeys(_REGIONS_IN_CONTAINER, self._region_of(grant))
        else:
            shared = {posixpath.dirname(variables.SHARED_REGION_PATH): self._cache_of(grant)}
        on_gke = any(mount.container_path == GKE_DRIVER_IN_CONTAINER for mount in response.mounts)
        for inside, outside, read_only in (
            (variables.LIBRARY_PATH, self._libraries / grant.library, True),
            ("/etc/ld.so.preload", self._gke_list if on_gke else self._list, True),
            *((inside, outside, False) for inside, outside in shared.items()),
            ("/tmp/vgpulock", self._lock, False),
        ):
            response.mounts.add(container_path=inside, host_path=str(outside), read_only=read_only)

    def prepare(self, *grants: Grant, starting: bool = False) -> None:
        """The kubelet replays our answer after a reboot, so its paths must be there again.

        A container that is `starting` gets a new shared region. In the old one, the library would
        go on counting the memory of dead processes whose IDs are in use again.
        """
        for grant in grants:
            if grant.library:
                try:
                    self._make_paths(grant)
                    self._make_region(grant, anew=starting)
                except OSError as error:  # The kubelet calls again before it starts the container.
                    log.error("cannot make the files that %s mounts: %s", grant.pod, error)

    def _make_paths(self, grant: Grant) -> None:
        for folder in self._cache_of(grant), self._lock:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)  # The container may run as anyone.
        self._caches.chmod(0o700)
        lists = {self._list: _PRELOADED, self._gke_list: _PRELOADED_ON_GKE}
        for path in *lists, self._libraries / grant.library, self._region_of(grant):
            if path.is_dir():  # What a runtime makes of a mount whose source is missing.
                shutil.rmtree(path)
        for path, libraries in lists.items():
            if not path.is_file():
                state.write_atomically(path, "".join(f"{each}\n" for each in libraries).encode())
        if not (missing := self._libraries / grant.library).is_file() and self.library:
            missing.hardlink_to(self._libraries / self.library)

    def _make_region(self, grant: Grant, *, anew: bool) -> None:
        region = self._region_of(grant)
        if self._can_seed_for(grant.library) and (anew or not region.exists()):
            state.write_atomically(region, shared_region.seed(grant.slices), mode=0o666)
        if anew:
            (self._cache_of(grant) / "usage").unlink(missing_ok=True)

    def clean_up(self, grants: Collection[Grant]) -> None:
        pods = {grant.uid for grant in grants}
        for folder in self._caches.glob("*"):
            if folder.name not in pods:
                shutil.rmtree(folder, ignore_errors=True)
        in_use = {self.library, *(grant.library for grant in grants)}
        for library in self._libraries.glob("*.so"):
            if library.name not in in_use:
                shutil.rmtree(library) if library.is_dir() else library.unlink()

    def _can_seed_for(self, library: str) -> bool:
        if library not in self._seedable:
            try:
                content = (self._libraries / library).read_bytes()
            except OSError:
                return False
            self._seedable[library] = shared_region.can_seed_for(content)
        return self._seedable[library]

    def _cache_of(self, grant: Grant) -> Path:
        """The folder in which the library makes a shared region that we have not seeded."""
        return self._caches / grant.uid / grant.container

    def _region_of(self, grant: Grant) -> Path:
        return self._caches / grant.uid / f"{grant.container}.region"

    def _adopt(self, content: bytes) -> str:
        """The loader only warns of a file that is no library, and the limit would be gone."""
        if not content.startswith(_ELF):
            return ""
        if shared_region.can_seed_for(content):
            content = side_effects.remove_from(content)
        path = self._libraries / f"libvgpu-{hashlib.sha256(content).hexdigest()[:16]}.so"
        if not path.exists():
            self._libraries.mkdir(exist_ok=True)
            state.write_atomically(path, content)
        return path.name
