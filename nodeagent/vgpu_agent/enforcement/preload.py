"""The files and variables that preload HAMi-core into a container with part of a GPU."""

import logging
import posixpath
import shutil
from collections.abc import Collection, Sequence
from pathlib import Path

from vgpu_agent import state
from vgpu_agent.enforcement import shared_region
from vgpu_agent.enforcement.libraries import Libraries
from vgpu_agent.host import GKE_DRIVER_IN_CONTAINER
from vgpu_agent.slices.checkpoint import Grant
from vgpu_agent.slices.container_edits import ContainerEdits, Mount
from vgpu_api import variables

log = logging.getLogger(__name__)

_PRELOADED = (variables.LIBRARY_PATH,)
# On GKE only LD_LIBRARY_PATH leads to the driver, and many images and all SSH sessions lack it.
_PRELOADED_ON_GKE = (
    *_PRELOADED,
    *(f"{GKE_DRIVER_IN_CONTAINER}/lib64/{name}" for name in ("libcuda.so.1", "libnvidia-ml.so.1")),
)


class Preload:
    """Keeps the files that containers mount to run under HAMi-core's library.

    `state_dir` must have the same path on the host as in the agent's container.
    """

    def __init__(self, state_dir: Path, libraries: Libraries) -> None:
        self._libraries = libraries
        self._caches = state_dir / "containers"
        self._lock = state_dir / "vgpulock"
        self._list = state_dir / "ld.so.preload"
        self._gke_list = state_dir / "ld.so.preload.gke"

    def edits_for(self, grant: Grant, *, on_gke: bool) -> ContainerEdits:
        # The file is mounted alone. Given its folder, a tenant could swap it for a link to one of
        # the host's files, which the runtime would mount at the next start.
        if self._libraries.can_seed_for(grant.library):
            shared = dict.fromkeys(shared_region.PATHS_IN_CONTAINER, self._region_of(grant))
        else:
            shared = {posixpath.dirname(variables.SHARED_REGION_PATH): self._cache_of(grant)}
        mounts = (
            Mount(variables.LIBRARY_PATH, str(self._libraries.folder / grant.library)),
            Mount("/etc/ld.so.preload", str(self._gke_list if on_gke else self._list)),
            *(Mount(inside, str(outside), read_only=False) for inside, outside in shared.items()),
            Mount("/tmp/vgpulock", str(self._lock), read_only=False),
        )
        return ContainerEdits(env=variables.of_library(grant.slices), mounts=mounts)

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

    def seeds_for(self, library: str) -> bool:
        return bool(library) and self._libraries.can_seed_for(library)

    def set_limits(self, grant: Grant, *, ended: Sequence[int] = ()) -> tuple[int, ...]:
        """Changes a running container's caps, and returns the MiB that its library counts.

        It goes on counting ended processes. A count that is exactly `ended` has only those.
        """
        nothing = (0,) * len(grant.slices)
        if not grant.is_seeded:
            return nothing
        return shared_region.set_limits(
            self._region_of(grant),
            len(grant.slices),
            lambda counted: grant.caps_at(nothing if counted == ended else counted),
        )

    def _make_paths(self, grant: Grant) -> None:
        for folder in self._cache_of(grant), self._lock:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)  # The container may run as anyone.
        self._caches.chmod(0o700)
        lists = {self._list: _PRELOADED, self._gke_list: _PRELOADED_ON_GKE}
        for path in *lists, self._libraries.folder / grant.library, self._region_of(grant):
            if path.is_dir():  # What a runtime makes of a mount whose source is missing.
                shutil.rmtree(path)
        for path, libraries in lists.items():
            if not path.is_file():
                state.write_atomically(path, "".join(f"{each}\n" for each in libraries).encode())
        self._libraries.restore(grant.library)

    def _make_region(self, grant: Grant, *, anew: bool) -> None:
        region = self._region_of(grant)
        if self._libraries.can_seed_for(grant.library) and (anew or not region.exists()):
            state.write_atomically(region, shared_region.seed(grant.wanted), mode=0o666)
        if anew:
            (self._cache_of(grant) / "usage").unlink(missing_ok=True)

    def clean_up(self, grants: Collection[Grant]) -> None:
        pods = {grant.uid for grant in grants}
        for folder in self._caches.glob("*"):
            if folder.name not in pods:
                shutil.rmtree(folder, ignore_errors=True)
        self._libraries.keep_only({grant.library for grant in grants})

    def _cache_of(self, grant: Grant) -> Path:
        """The folder in which the library makes a shared region that we have not seeded."""
        return self._caches / grant.uid / grant.container

    def _region_of(self, grant: Grant) -> Path:
        return self._caches / grant.uid / f"{grant.container}.region"
