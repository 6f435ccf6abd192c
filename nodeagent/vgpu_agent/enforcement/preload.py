"""The files and variables that preload HAMi-core into a container with part of a GPU."""

import contextlib
import logging
import posixpath
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from vgpu_agent import state
from vgpu_agent.enforcement import cgroups, container_files, shared_region
from vgpu_agent.enforcement.libraries import Libraries
from vgpu_agent.host import GKE_DRIVER_IN_CONTAINER, Host
from vgpu_agent.slices.checkpoint import Grant, Key, PodContainer
from vgpu_agent.slices.container_edits import ContainerEdits, Mount
from vgpu_api import variables
from vgpu_api.slices import Slice

log = logging.getLogger(__name__)

_CACHE = posixpath.dirname(variables.SHARED_REGION_PATH)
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

    def __init__(self, state_dir: Path, libraries: Libraries, host: Host) -> None:
        self._libraries = libraries
        self._host = host
        self._started: dict[Key, dict[str, PodContainer]] = {}
        """For each request of a claim, the containers that have its library, by ID."""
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
            shared = {_CACHE: self._cache_of(grant)}
        mounts = (
            Mount(variables.LIBRARY_PATH, str(self._libraries.folder / grant.library)),
            Mount("/etc/ld.so.preload", str(self._gke_list if on_gke else self._list)),
            *(Mount(inside, str(outside), read_only=False) for inside, outside in shared.items()),
            Mount("/tmp/vgpulock", str(self._lock), read_only=False),
        )
        env = variables.of_library(grant.slices)
        if not grant.is_claim:
            return ContainerEdits(env=env, mounts=mounts)
        # A claim's containers all get the same edits, and start without a call to us. The library
        # knows processes by their IDs, so in one region it would mix up theirs, and count the dead.
        template = Mount(posixpath.dirname(_CACHE), str(self._cache_of(grant)))
        others = (each for each in mounts if not each.container_path.startswith(_CACHE))
        return ContainerEdits(env=env, mounts=(template, *others), private_copies=(_CACHE,))

    def prepare(self, *grants: Grant, starting: bool = False) -> None:
        """Makes the files that the grants mount, which a reboot or a person may have removed.

        A container that is `starting` gets a new shared region. In the old one, the library would
        go on counting the memory of dead processes whose IDs are in use again.
        """
        for grant in grants:
            if grant.library:
                try:
                    self._make_paths(grant)
                    self._make_region(grant, anew=starting)
                except OSError as error:  # The kubelet calls again before it starts the container.
                    log.error("cannot make the files that %s mounts: %s", grant.holder, error)

    def follow_claims(
        self, grants: Iterable[Grant], users: Mapping[Key, Iterable[PodContainer]]
    ) -> None:
        """Renews a claim's shared region after each start of one of its containers.

        For limits, the kubelet's call before the start does that. For claims there is no such call.
        """
        before, self._started = self._started, {}
        for grant in (each for each in grants if each.is_claim and each.is_seeded):
            started = self._started[grant.key] = cgroups.containers_of(users.get(grant.key, ()))
            if started.keys() - before.get(grant.key, {}).keys():
                self.prepare(grant, starting=True)  # For whichever comes next.
                if grant.revision:  # It may have taken its copy just before a resize.
                    with contextlib.suppress(OSError):  # The resize reports that itself.
                        self.set_limits(grant)

    def can_seed_for(self, library: str) -> bool:
        return bool(library) and self._libraries.can_seed_for(library)

    def set_limits(self, grant: Grant, *, ended: Sequence[int] = ()) -> tuple[int, ...]:
        """Changes a running container's caps, and returns the MiB that its library counts.

        The library goes on counting processes that have ended. `ended` is its count when NVML
        last listed no process, so a count that is still the same stands for no use.
        """
        nothing = (0,) * len(grant.slices)
        if not grant.is_seeded:
            return nothing

        def caps_at(counted: Sequence[int]) -> Sequence[Slice]:
            return grant.caps_at(nothing if counted == ended else counted)

        if not grant.is_claim:
            return shared_region.set_limits(self._region_of(grant), len(grant.slices), caps_at)
        self._make_region(grant, anew=True)
        regions = container_files.opened(
            self._started.get(grant.key, {}), shared_region.PATHS_IN_CONTAINER, self._host
        )
        counts = [shared_region.set_limits(each, len(grant.slices), caps_at) for each in regions]
        return tuple(map(sum, zip(nothing, *counts, strict=True)))

    def _make_paths(self, grant: Grant) -> None:
        for folder in self._cache_of(grant), self._lock:
            folder.mkdir(parents=True, exist_ok=True)
            folder.chmod(0o777)  # The container may run as anyone.
        self._caches.chmod(0o700)
        if grant.is_claim:  # Its folder is mounted read-only, so it must have the mount points.
            (cache := self._inside_template(grant, _CACHE)).mkdir(exist_ok=True)
            cache.chmod(0o777)
            self._inside_template(grant, variables.LIBRARY_PATH).touch()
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
            seed = shared_region.seed(grant.wanted)
            if grant.is_claim:
                template = self._inside_template(grant, variables.SHARED_REGION_PATH)
                state.write_atomically(template, seed, mode=0o666)
            state.write_atomically(region, seed, mode=0o666)
        if anew:
            (self._cache_of(grant) / "usage").unlink(missing_ok=True)

    def clean_up(self, grants: Collection[Grant]) -> None:
        state.keep_only(self._caches, {grant.uid for grant in grants})
        self._libraries.keep_only({grant.library for grant in grants})

    def _cache_of(self, grant: Grant) -> Path:
        """The folder in which the library makes a shared region that we have not seeded.

        For a claim it is the template of the library's folder, and no container can write it.
        """
        return self._caches / grant.uid / grant.name

    def _inside_template(self, grant: Grant, path: str) -> Path:
        return self._cache_of(grant) / posixpath.relpath(path, posixpath.dirname(_CACHE))

    def _region_of(self, grant: Grant) -> Path:
        return self._caches / grant.uid / f"{grant.name}.region"
