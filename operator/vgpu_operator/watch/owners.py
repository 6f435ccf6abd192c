"""Reads the owners of the pods whose gang, queue or priority depends on them.

It gets single objects, since a watch of every Job and ReplicaSet would cost those who use neither.
"""

import asyncio
import dataclasses
import itertools
import logging
from collections.abc import Callable

import msgspec

from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Body, Owner
from vgpu_api.k8s.pods import Pod
from vgpu_api.process import tasks
from vgpu_operator.parsing import declarations, owners
from vgpu_operator.parsing.owners import Chain
from vgpu_operator.parsing.workloads import Workload

log = logging.getLogger(__name__)

Handler = Callable[[Pod], None]

_READERS = 16
_MOST_OWNERS = 8
_REFRESH_EVERY_S = 2
_MOST_REFRESHED_AT_ONCE = 10
_IDLE_ROUNDS = 15  # A pod is in no watch between its Binding and the news of it.


@dataclasses.dataclass(eq=False)
class _Family:
    """The pods that have one owner in common, and what is known of it and of those above it."""

    namespace: str
    owner: Owner
    chain: Chain | None = None
    problem: str = ""  # Why there is no chain.
    pods: dict[tuple[str, Handler], Pod] = dataclasses.field(default_factory=dict)
    unread: set[str] = dataclasses.field(default_factory=set)
    """The pending pods that came after the last reading began."""
    is_being_read: bool = False
    idle_rounds: int = 0


class Owners:
    """Gives each pod's owners to its handler, and calls that again when they have changed."""

    def __init__(self) -> None:
        self.has_reader = False
        """Without one, a pod is judged by what is known already."""
        self._families: dict[tuple[str, Owner], _Family] = {}
        self._family_of: dict[tuple[str, Handler], _Family] = {}
        self._due: dict[_Family, None] = {}
        self._stale: dict[_Family, None] = {}
        """To be read at a limited rate. Nothing waits for these."""
        self._filled = asyncio.Event()
        self._read_one = asyncio.Event()

    def of_pending(self, pod: Pod, handler: Handler) -> Chain | None:
        """Returns None until they have been read since the pod came. Raises InvalidError."""
        is_new = (pod.metadata.uid, handler) not in self._family_of
        if (family := self._join(pod, handler)) is None:
            return ()
        if is_new and self.has_reader:
            family.unread.add(pod.metadata.uid)
            self._read_soon(family)
        if pod.metadata.uid in family.unread:
            return None
        if family.problem:
            raise InvalidError(family.problem)
        return family.chain or ()

    def of_placed(self, pod: Pod, handler: Handler) -> Chain:
        if (family := self._join(pod, handler)) is None:
            return ()
        if family.chain is None and not family.problem:
            if pod.finished:
                self._stale[family] = None
            else:
                self._read_soon(family)
        return family.chain or ()

    def forget(self, uid: str, handler: Handler, *, may_have_changed: bool = False) -> None:
        if family := self._family_of.pop((uid, handler), None):
            del family.pods[uid, handler]
            if may_have_changed:
                self._stale[family] = None

    async def run(self, kube: Kube) -> None:
        await tasks.race(self._refresh(), *(self._read_due(kube) for _ in range(_READERS)))

    async def load(self, kube: Kube) -> None:
        """Reads them once, for a command that only looks."""
        await tasks.race(self.run(kube), self.synced())
        self.has_reader = False

    async def synced(self) -> None:
        """Returns once the owners of the pending and running pods so far have been asked for."""
        unread = [
            each for each in self._families.values() if each.is_being_read or each in self._due
        ]
        while unread := [each for each in unread if each.chain is None and not each.problem]:
            await tasks.wait_for(self._read_one, None)

    def _join(self, pod: Pod, handler: Handler) -> _Family | None:
        key, namespace = (pod.metadata.uid, handler), pod.metadata.namespace
        self.forget(*key)
        if (owner := declarations.owner_to_read(pod)) is None:
            return None
        if (family := self._families.get((namespace, owner))) is None:
            family = self._families[namespace, owner] = _Family(namespace, owner)
        self._family_of[key], family.pods[key], family.idle_rounds = family, pod, 0
        return family

    def _read_soon(self, family: _Family) -> None:
        if not family.is_being_read:
            self._due[family] = None
            self._filled.set()

    async def _refresh(self) -> None:
        """Reads some owners again, since one can be edited while its pods wait."""
        while True:
            await asyncio.sleep(_REFRESH_EVERY_S)
            for key, family in list(self._families.items()):
                family.idle_rounds += not family.pods
                if family.idle_rounds > _IDLE_ROUNDS:
                    del self._families[key]
                    self._stale.pop(family, None)
                elif family.problem or any(not pod.spec.node_name for pod in family.pods.values()):
                    self._stale[family] = None
            for family in list(itertools.islice(self._stale, _MOST_REFRESHED_AT_ONCE)):
                del self._stale[family]
                self._read_soon(family)

    async def _read_due(self, kube: Kube) -> None:
        while True:
            while not self._due:
                await tasks.wait_for(self._filled, None)
            del self._due[family := next(iter(self._due))]
            family.is_being_read = True
            try:
                await self._read(kube, family)
            finally:
                family.is_being_read = False
                if family.unread:
                    self._read_soon(family)
                self._read_one.set()

    async def _read(self, kube: Kube, family: _Family) -> None:
        covered, before = set(family.unread), (_declared(family.chain), family.problem)
        try:
            chain = await _chain_from(kube, family.namespace, family.owner)
            # The pods of a deleted owner keep their gang until they go too.
            family.chain, family.problem = chain or family.chain or _blank(family.owner), ""
        except (KubeError, msgspec.ValidationError) as error:
            log.debug("cannot read %s %s: %s", family.owner.kind, family.owner.name, error)
            if family.chain is None:
                family.problem = f"its owner, a {family.owner.kind}, cannot be read: {error}"
        family.unread -= covered
        has_changed = (_declared(family.chain), family.problem) != before
        for (uid, handler), pod in list(family.pods.items()):
            if has_changed or uid in covered:
                try:
                    handler(pod)
                except Exception:  # One odd pod must not stop the reading for all the others.
                    log.exception("cannot handle pod %s", pod.key)


async def _chain_from(kube: Kube, namespace: str, nearest: Owner) -> Chain:
    chain: list[Workload] = []
    owner: Owner | None = nearest
    while owner and len(chain) < _MOST_OWNERS:
        body = await kube.find(owners.path_of(owner, namespace), Body)
        if body is None or owner.uid not in ("", body["metadata"].get("uid")):
            break
        chain.append(owners.parse(body))
        owner = owners.above(chain[-1].metadata)
    return chain


def _blank(owner: Owner) -> Chain:
    """A chain for an owner that was not found. Its kind alone gives some of its rules."""
    return [owners.parse({"apiVersion": owner.api_version, "kind": owner.kind})]


def _declared(chain: Chain | None) -> Chain | None:
    return chain and [each.without_status() for each in chain]
