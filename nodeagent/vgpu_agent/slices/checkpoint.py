"""What each container and claim was given. The kubelet's records omit init containers and UIDs."""

from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec

from vgpu_agent.state import StateFile
from vgpu_api import claims, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import claim_names
from vgpu_api.slices import Load, Slice, Slices

Key = tuple[str, str]
"""A pod's UID and a container's name, or a claim's UID and a request's name."""

Holdings = Mapping[str | Key, Mapping[str, Load]]
"""What is taken of each GPU, by a pod's UID for its limits, and by the key of a claim's request."""


class PodContainer(NamedTuple):
    """One container of a pod."""

    pod: Pod
    container: str


class Grant(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The slices that were given to one container of a pod, or to one request of a claim."""

    uid: str  # Of the holder, which is that pod or claim.
    holder: str = msgspec.field(name="pod")  # As namespace/name.
    name: str = msgspec.field(name="container")  # Of the container or the request.
    slots: frozenset[str] = frozenset()
    slices: tuple[Slice, ...]
    whole: bool = False
    library: str = ""  # The file name of the preloaded library, if there is one.
    is_seeded: bool = False  # Whether we write the library's limits, and so can change them.
    revision: int = 0  # Of the latest resize that was applied to it.
    target: tuple[Slice, ...] = ()  # What it is shrinking to.
    is_claim: bool = False
    queue: str = ""  # A claim's. A pod has its own in its annotation.

    @property
    def key(self) -> Key:
        return self.uid, self.name

    @property
    def wanted(self) -> tuple[Slice, ...]:
        return self.target or self.slices

    def caps_at(self, used_mib: Sequence[int]) -> tuple[Slice, ...]:
        """Returns the wanted slices, raised to the use where a shrink has yet to get there."""
        return tuple(
            Slice(held.gpu, min(held.memory_mib, max(wanted.memory_mib, mib)), held.cores)
            for held, wanted, mib in zip(self.slices, self.wanted, used_mib, strict=True)
        )


def joined(grants: Sequence[Grant]) -> Grant:
    """Makes one grant of the requests that a container uses. Several must be for whole GPUs."""
    if len(grants) == 1:
        return grants[0]
    ordered = sorted(grants, key=lambda grant: grant.name)
    held = tuple(each for grant in ordered for each in grant.slices)
    return msgspec.structs.replace(ordered[0], name="", slices=held)


class Checkpoint:
    """The grants of this node's live pods and prepared claims, which are kept on disk."""

    def __init__(self, path: Path) -> None:
        self._file = StateFile(path, Grant)
        self.by_pod: dict[str, dict[str, Grant]] = {}
        self.by_claim: dict[str, dict[str, Grant]] = {}
        """By namespace/name, since that is how pods know their claims, and then by request."""
        for grant in self._file.load():
            self._put(grant)

    def all(self) -> list[Grant]:
        holders = *self.by_pod.values(), *self.by_claim.values()
        return [grant for grants in holders for grant in grants.values()]

    def of(self, uid: str, container: str) -> Grant | None:
        """What the container was given for its limits."""
        return self.by_pod.get(uid, {}).get(container)

    def claims_of(self, pod: Pod) -> dict[str, dict[str, Grant]]:
        """The pod's prepared claims, by its own names for them."""
        if not (self.by_claim and pod.spec.resource_claims):
            return {}
        keys = claim_keys(pod).items()
        return {own: self.by_claim[key] for own, key in keys if key in self.by_claim}

    def claimed_by(self, pod: Pod) -> dict[str, list[Grant]]:
        """The requests that each container uses, for those that use any."""
        if not (prepared := self.claims_of(pod)):
            return {}
        return {
            container.name: [prepared[use.claim][use.request] for use in uses]
            for container in pod.spec.all_containers
            if (uses := claims.uses_of(container, prepared))
        }

    def grants_of(self, pod: Pod) -> dict[str, Grant]:
        """What each container has, by its limits or by a claim."""
        claimed = {name: joined(grants) for name, grants in self.claimed_by(pod).items()}
        return claimed | self.by_pod.get(pod.metadata.uid, {})

    def users(self, pods: Iterable[Pod]) -> dict[Key, list[PodContainer]]:
        """The containers that use each grant, by its key."""
        found: dict[Key, list[PodContainer]] = {}
        for pod in pods:
            own = {name: [grant] for name, grant in self.by_pod.get(pod.metadata.uid, {}).items()}
            for name, grants in (self.claimed_by(pod) | own).items():
                for grant in grants:
                    found.setdefault(grant.key, []).append(PodContainer(pod, name))
        return found

    def slices_of(self, pod: Pod) -> Slices:
        """The granted slices, and the annotation's for containers that have no grant yet."""
        granted = {name: grant.slices for name, grant in self.grants_of(pod).items()}
        try:
            return {**slices.of_pod(pod), **granted}
        except InvalidError:
            return granted

    def gpus_of(self, pod: Pod) -> set[str]:
        return {each.gpu for held in self.slices_of(pod).values() for each in held}

    def current_phase(self, pod: Pod) -> tuple[str, ...]:
        """The names of the containers whose slices are in force now."""
        running = {each.name for each in pod.status.init_container_statuses if each.state.running}
        lasting, *initial = pod.spec.phases(self.grants_of(pod))
        return next((phase for phase in initial if phase[-1] in running), lasting)

    def claims_in_use(self, pods: Iterable[Pod]) -> dict[str, dict[str, Grant]]:
        """The part of `by_claim` that these pods name."""
        prepared = (grants for pod in pods for grants in self.claims_of(pod).values())
        return {next(iter(grants.values())).holder: grants for grants in prepared}

    def holdings(self, pods: Collection[Pod]) -> Holdings:
        """What the admitted ones among these pods take, and their claims.

        The operator frees a claim with its last pod, which can be before the kubelet says so.
        """
        admitted = (pod for pod in pods if pod.metadata.uid in self.by_pod or pod.status.start_time)
        claimed = (each for grants in self.claims_in_use(pods).values() for each in grants.values())
        return {
            **{pod.metadata.uid: own_loads(pod, self.slices_of(pod)) for pod in admitted},
            **{grant.key: slices.loads(grant.slices) for grant in claimed},
        }

    def awaits_admission(self, pod: Pod) -> bool:
        """Whether the kubelet has yet to ask for one of the pod's slices."""
        if pod.status.start_time or pod.metadata.deletion_timestamp:
            return False
        return not self.slices_of(pod).keys() <= self.grants_of(pod).keys()

    def with_slots(self, slots: Collection[str]) -> list[Grant]:
        """The grants with exactly these slots. An init container hands its slots on."""
        wanted = frozenset(slots)
        return [grant for grant in self.all() if grant.slots == wanted and not grant.is_claim]

    def add(self, grant: Grant) -> None:
        self._put(grant)
        self._save()

    def release(self, claim_uid: str) -> None:
        for key in {
            grant.holder for grant in self.all() if grant.is_claim and grant.uid == claim_uid
        }:
            del self.by_claim[key]
            self._save()

    def keep_only(self, uids: Container[str]) -> None:
        """Forgets the grants of all pods but these. Claims stay until they are released."""
        self._file.retry()
        if gone := [uid for uid in self.by_pod if uid not in uids]:
            for uid in gone:
                del self.by_pod[uid]
            self._save()

    def _save(self) -> None:
        self._file.save(self.all())

    def _put(self, grant: Grant) -> None:
        holders, key = (self.by_claim, grant.holder) if grant.is_claim else (self.by_pod, grant.uid)
        holders.setdefault(key, {})[grant.name] = grant


def claim_keys(pod: Pod) -> dict[str, str]:
    """The namespace/name of each of the pod's claims that exists, by its own name for it."""
    named = claim_names(pod).items()
    return {own: f"{pod.metadata.namespace}/{name}" for own, name in named if name}


def own_loads(pod: Pod, held: Slices) -> dict[str, Load]:
    """The most that a pod with these slices takes by its limits."""
    own = claims.by_limits(pod, held)
    return slices.peak_loads(own, pod.spec.phases(own))
