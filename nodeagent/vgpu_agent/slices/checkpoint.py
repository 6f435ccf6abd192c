"""What each container was given. The kubelet's own records omit init containers and UIDs."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from pathlib import Path

import msgspec

from vgpu_agent.state import StateFile
from vgpu_api import slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.slices import Slice, Slices


class Grant(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The slices that one container was given."""

    uid: str
    pod: str  # namespace/name
    container: str
    slots: frozenset[str]
    slices: tuple[Slice, ...]
    whole: bool = False
    library: str = ""  # The file name of the preloaded library, if there is one.
    is_seeded: bool = False  # Whether we write the library's limits, and so can change them.
    revision: int = 0  # That of the last resize that it has taken up.
    target: tuple[Slice, ...] = ()  # What it is shrinking to.

    @property
    def wanted(self) -> tuple[Slice, ...]:
        return self.target or self.slices

    def caps_at(self, used_mib: Sequence[int]) -> tuple[Slice, ...]:
        """As near to what is wanted as they can be without going below the use."""
        return tuple(
            Slice(held.gpu, min(held.memory_mib, max(wanted.memory_mib, mib)), held.cores)
            for held, wanted, mib in zip(self.slices, self.wanted, used_mib, strict=True)
        )


class Checkpoint:
    """The grants of this node's live pods, which are kept on disk."""

    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, Grant)
        self.by_pod: dict[str, dict[str, Grant]] = {}
        for grant in self._file.load():
            self.by_pod.setdefault(grant.uid, {})[grant.container] = grant

    def all(self) -> list[Grant]:
        return [grant for grants in self.by_pod.values() for grant in grants.values()]

    def of(self, uid: str, container: str) -> Grant | None:
        return self.by_pod.get(uid, {}).get(container)

    def slices_of(self, pod: Pod) -> Slices:
        """What was granted counts, whatever has been done to the pod's annotation since."""
        grants = self.by_pod.get(pod.metadata.uid, {})
        granted = {name: grant.slices for name, grant in grants.items()}
        try:
            return {**slices.of_pod(pod), **granted}
        except InvalidError:
            return granted

    def gpus_of(self, pod: Pod) -> set[str]:
        return {each.gpu for held in self.slices_of(pod).values() for each in held}

    def current_phase(self, pod: Pod) -> tuple[str, ...]:
        """The names of the containers whose slices are in force now."""
        running = {each.name for each in pod.status.init_container_statuses if each.state.running}
        lasting, *initial = pod.spec.phases(self.by_pod.get(pod.metadata.uid, {}))
        return next((phase for phase in initial if phase[-1] in running), lasting)

    def admitted_besides(self, pod: Pod, pods: Iterable[Pod]) -> Iterator[tuple[Pod, Slices]]:
        for other in pods:
            uid = other.metadata.uid
            if (uid in self.by_pod or other.status.start_time) and uid != pod.metadata.uid:
                yield other, self.slices_of(other)

    def awaits_admission(self, pod: Pod) -> bool:
        """Whether the kubelet has yet to ask for one of the pod's slices."""
        if pod.status.start_time or pod.metadata.deletion_timestamp:
            return False
        return any(self.of(pod.metadata.uid, name) is None for name in self.slices_of(pod))

    def with_slots(self, slots: Collection[str]) -> list[Grant]:
        """There are several where a container took over the slots of its pod's init container."""
        wanted = frozenset(slots)
        return [grant for grant in self.all() if grant.slots == wanted]

    def add(self, grant: Grant) -> None:
        self.by_pod.setdefault(grant.uid, {})[grant.container] = grant
        self._file.save(self.all())

    def keep_only(self, uids: Container[str]) -> None:
        self._file.retry()
        if gone := [uid for uid in self.by_pod if uid not in uids]:
            for uid in gone:
                del self.by_pod[uid]
            self._file.save(self.all())
