"""What the operator reads from the API server, apart from what Kopf watches."""

import asyncio
import itertools
from typing import Any

from vgpu_api import names
from vgpu_api.client import paths
from vgpu_api.client.failures import retry_forever
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import BY_UID, Watch
from vgpu_api.k8s import objects, pods, storage
from vgpu_api.k8s.objects import Body
from vgpu_api.process import tasks
from vgpu_operator.watch.claim_informers import ClaimInformers
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.pod_groups import PodGroups
from vgpu_operator.watch.policy_informers import PolicyInformers

_SWEEP_EVERY_S = 30
_STORAGE: dict[str, type[objects.Object]] = {
    paths.CLAIMS: storage.Claim,
    paths.VOLUMES: storage.Volume,
    f"{paths.STORAGE}/storageclasses": storage.StorageClass,
    f"{paths.STORAGE}/csinodes": storage.CsiNode,
    f"{paths.STORAGE}/csidrivers": storage.CsiDriver,
    f"{paths.STORAGE}/csistoragecapacities": storage.StorageCapacity,
    f"{paths.STORAGE}/volumeattachments": storage.Attachment,
}


class Informers:
    """Our own watches, and the listings that make up for what Kopf does not report."""

    def __init__(self, kube: Kube, handlers: EventHandlers) -> None:
        self._kube = kube
        self._handlers = handlers
        handlers.agents.namespaces.add(kube.namespace)
        handlers.owners.has_reader = True
        # A field selector cannot name several schedulers, so with aliases the handlers pick ours.
        ours = f",spec.schedulerName={names.SCHEDULER}" if len(handlers.schedulers) == 1 else ""
        self.pending_pods = f"spec.nodeName={ours}"
        self.policies = PolicyInformers(kube, handlers)
        self._dra = ClaimInformers(kube, handlers.claims)
        self.storage_changed = asyncio.Event()
        self.seeded = asyncio.Event()
        """Kopf starts only after this, so that no older state overwrites its news."""
        self.bound_pods = Watch(
            kube,
            paths.PODS,
            pods.Pod,
            on_change=handlers.bound_pod,
            on_gone=handlers.bound_pod_gone,
            fields=f"spec.nodeName!=,{pods.UNFINISHED}",
            key=BY_UID,
        )
        self._watches: list[Watch[Any] | PodGroups] = [
            self.bound_pods,
            Watch(
                kube,
                paths.PODS,
                pods.Pod,
                on_change=handlers.succeeded_pod,
                on_gone=handlers.succeeded_pod_gone,
                fields=f"status.phase=Succeeded{ours}",
                key=BY_UID,
            ),
            Watch(
                kube,
                paths.PODS,
                pods.Pod,
                on_change=handlers.foreign_pending_pod,
                on_gone=handlers.planner.rival_gone,
                fields=f"spec.nodeName=,spec.schedulerName!={names.SCHEDULER}",
                key=BY_UID,
            ),
            *self.policies.watches,
            self._dra.claims,
            Watch(
                kube, paths.NODES, objects.Node, on_change=handlers.node, on_gone=handlers.node_gone
            ),
            Watch(
                kube,
                paths.NAMESPACES,
                objects.Object,
                on_change=handlers.namespace,
                on_gone=handlers.namespace_gone,
            ),
            *itertools.starmap(self._storage_watch, _STORAGE.items()),
        ]

    async def load(self) -> None:
        """Reads everything once, for a command that only looks."""
        await asyncio.gather(*(watch.load() for watch in self._watches), self._dra.load())
        await self._seed()
        await self._handlers.owners.load(self._kube)
        self.policies.flush()
        await self.policies.activities.load()

    async def run(self) -> None:
        await tasks.race(
            self._seed_and_sweep(),
            self._handlers.owners.run(self._kube),
            self.policies.activities.run(),
            self._dra.run(),
            *(watch.run() for watch in self._watches),
        )

    @property
    def is_synced(self) -> bool:
        return self.seeded.is_set() and all(watch.synced.is_set() for watch in self._watches)

    async def synced(self) -> None:
        """Returns when the planner knows the whole cluster."""
        for event in self.seeded, *(watch.synced for watch in self._watches):
            await event.wait()
        await self._dra.synced()
        await self._handlers.owners.synced()
        self.policies.flush()
        await self.policies.activities.synced()

    async def relist_placed(self) -> None:
        """Returns once every pod and claim that has been given room so far is known."""
        for listed in self.bound_pods.relist(), self._dra.claims.relist():
            await listed.wait()

    async def _seed(self) -> None:
        """Kopf never says when its first listing is whole, and fairness needs every pending pod."""
        async for nodes in self._kube.pages(paths.VGPUNODES, Body):
            for body in nodes.items or ():
                self._handlers.vgpunode_body(body)
        async for page in self._kube.pages(
            paths.PODS, pods.Pod, {"fieldSelector": self.pending_pods}
        ):
            for pod in page.items or ():
                if not self._handlers.planner.view.is_placed(pod.metadata.uid):
                    self._handlers.pending_pod(pod)

    async def _seed_and_sweep(self) -> None:
        await retry_forever(self._seed, "list pending pods and vgpunodes")
        self.seeded.set()
        while True:
            await asyncio.sleep(_SWEEP_EVERY_S)
            await retry_forever(self.sweep, "list pending pods and vgpunodes")

    async def sweep(self) -> None:
        """Kopf does not report what was deleted while its watch was broken."""
        handlers = self._handlers
        if known := set(handlers.pending):
            for uid in known - await self._uids(paths.PODS, self.pending_pods):
                handlers.pending_pod_gone(uid)
        # A pod that was deleted while its Binding was on its way leaves no other trace.
        view = handlers.planner.view
        handlers.translated.keep_only(lambda uid: uid in handlers.pending or view.is_placed(uid))
        name_of = {each.metadata.uid: name for name, each in handlers.vgpunodes.items()}
        for uid in name_of.keys() - await self._uids(paths.VGPUNODES):
            handlers.vgpunode_gone(name_of[uid], uid)

    async def _uids(self, path: str, fields: str = "") -> set[str]:
        items = await self._kube.list(path, objects.Object, {"fieldSelector": fields})
        return {item.metadata.uid for item in items}

    def _storage_watch(self, path: str, kind: type[objects.Object]) -> Watch[Any]:
        def pass_on(key: str, item: objects.Object | None = None) -> None:
            self._handlers.planner.set_storage(kind, key, item)
            self.storage_changed.set()
            self.storage_changed.clear()

        return Watch(
            self._kube, path, kind, on_change=lambda item: pass_on(item.key, item), on_gone=pass_on
        )
