"""Frees the claims that are reserved for a pod whose Binding failed, or was a past leader's.

The controller manager frees a claim only once its pods have ended, and these still wait.
"""

import asyncio
import functools
import logging

from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.resource_claims import FINALIZER, ResourceClaim
from vgpu_api.process import tasks
from vgpu_operator.actions.claim_writer import ClaimError, ClaimWriter
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.writer import Writer

log = logging.getLogger(__name__)

_LOOK_EVERY_S = 0.1
_PAUSE_AFTER_FAILURE_S = 10


class ClaimReleaser:
    """Looks after the waiting pods that have a reserved claim, for one term as leader.

    The planner places no such pod, so a release never meets a Binding.
    """

    def __init__(self, writer: Writer, handlers: EventHandlers) -> None:
        self._writer = writer.share()
        self._known = handlers.claims
        self._claims = ClaimWriter(self._writer, handlers.claims)
        self._view = handlers.planner.view
        self._busy: set[str] = set()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                while not self._known.reserved:
                    await tasks.wait_for(self._known.has_reserved, None)
                for uid in sorted(filter(self._is_left, self._known.reserved - self._busy)):
                    self._busy.add(uid)
                    group.create_task(self._release(uid))
                await asyncio.sleep(_LOOK_EVERY_S)

    def _is_left(self, uid: str) -> bool:
        return uid in self._known.waiting.pods and not self._view.is_placed(uid)

    async def _release(self, uid: str) -> None:
        try:
            if self._is_left(uid) and await self._is_unbound(self._known.waiting.pods[uid]):
                for claim in self._known.reserved_for(uid):
                    await self._claims.change(claim.key, functools.partial(self._next_patch, uid))
                    await self._claims.change(claim.key, _without_finalizer)
                    log.info("released claim %s, whose pod was not bound", claim.key)
        except (ClaimError, KubeError) as error:
            log.warning("cannot release a claim, and will try again: %s", error)
            await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
        finally:
            self._busy.remove(uid)

    async def _is_unbound(self, pod: Pod) -> bool:
        """Reads the pod afresh. Somebody else may have bound it before our watch shows that."""
        path = paths.pod(pod.metadata.namespace, pod.metadata.name)
        now = await self._writer.send(lambda: self._writer.kube.find(path, Pod))
        return not (now and now.metadata.uid == pod.metadata.uid and now.spec.node_name)

    def _next_patch(self, uid: str, claim: ResourceClaim) -> Body | None:
        """Takes the pod out of the claim, and frees that if it was the last.

        An allocation without the finalizer was made by no scheduler, so it stays.
        """
        if not (self._is_left(uid) and claim.is_reserved_for(uid)):
            return None
        others = [each for each in claim.status.reserved_for if each.uid != uid]
        if others or FINALIZER not in claim.metadata.finalizers:
            return {"status": {"reservedFor": others}}
        return {"status": dict.fromkeys(["reservedFor", "allocation", "devices"])}


def _without_finalizer(claim: ResourceClaim) -> Body | None:
    finalizers = claim.metadata.finalizers
    if claim.status.allocation or FINALIZER not in finalizers:
        return None
    return {"metadata": {"finalizers": [each for each in finalizers if each != FINALIZER]}}
