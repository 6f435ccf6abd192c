"""Prepares the slices of a container or a claim, for one of the plugins to deliver."""

from collections.abc import Sequence

import msgspec

from vgpu_agent.enforcement import cgroups
from vgpu_agent.enforcement.enforcer import Enforcer
from vgpu_agent.gpus import absence
from vgpu_agent.host import GKE_DRIVER_IN_CONTAINER
from vgpu_agent.node.view import NodeView
from vgpu_agent.reconciler import Reconciler
from vgpu_agent.slices import checks
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, Holdings, own_loads
from vgpu_agent.slices.container_edits import ContainerEdits
from vgpu_agent.slices.injection import Injector
from vgpu_agent.slices.size_files import SizeFiles
from vgpu_api import names, slices
from vgpu_api.claims import Assignment
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.vgpunodes import RUNTIME_NOT_READY


class Preparer:
    """Checks, records and prepares grants, for the device plugin and the DRA driver alike."""

    def __init__(
        self,
        node: NodeView,
        checkpoint: Checkpoint,
        injector: Injector,
        size_files: SizeFiles,
        enforcer: Enforcer,
        reconciler: Reconciler,
    ) -> None:
        self._node = node
        self._checkpoint = checkpoint
        self._injector = injector
        self._size_files = size_files
        self._enforcer = enforcer
        self._reconciler = reconciler

    def check(self, pod: Pod, container: str) -> Grant:
        """Returns what the container may have, or raises InvalidError. It changes nothing."""
        ask, held = checks.slices_for(pod, container)
        self._check_room({pod.metadata.uid: own_loads(pod, slices.of_pod(pod))})
        grant = Grant(
            uid=pod.metadata.uid, holder=pod.key, name=container, slices=held, whole=ask.whole
        )
        return self._with_library(grant, [pod])

    def check_claim(self, key: str, assignment: Assignment, pods: Sequence[Pod]) -> list[Grant]:
        """As `check`, for each request of a claim. `pods` are those that name the claim."""
        grants = [
            Grant(
                uid=assignment.uid,
                holder=key,
                name=request,
                slices=held,
                whole=request in assignment.whole,
                is_claim=True,
                queue=assignment.queue,
            )
            for request, held in assignment.requests.items()
        ]
        for pod in pods:
            checks.check_uses(pod, key, grants, self._checkpoint.claims_of(pod))
        self._check_room({grant.key: slices.loads(grant.slices) for grant in grants})
        return [self._with_library(grant, pods) for grant in grants]

    def _check_room(self, wanted: Holdings) -> None:
        held = self._checkpoint.holdings(self._node.live_pods)
        checks.check_room(wanted, held, self._reconciler.allocatable.ceiling_mib)

    def _with_library(self, grant: Grant, pods: Sequence[Pod]) -> Grant:
        wishes = {
            pod.metadata.annotations.get(names.PRELOAD, "").strip().casefold() for pod in pods
        }
        if grant.whole or slices.are_instances(grant.slices) or wishes == {"false"}:
            return grant
        library = self._enforcer.levels.library_for(grant.slices)
        is_seeded = self._enforcer.preload.can_seed_for(library)
        return msgspec.structs.replace(grant, library=library, is_seeded=is_seeded)

    def prepare(self, grant: Grant) -> ContainerEdits:
        """Records the grant, makes its files, and returns what the runtime must add."""
        self._checkpoint.add(grant)
        self._node.changes.notify()
        return self.edits_for(grant)

    def edits_for(self, grant: Grant) -> ContainerEdits:
        """Returns what the runtime must add, and makes the files that it will mount."""
        by_uuid = {card.uuid: card for card in self._reconciler.cards}
        own = [by_uuid[each.gpu] for each in grant.slices if each.gpu in by_uuid]
        listed = self._reconciler.monitor.survey.cards
        edits = self._injector.edits_for(grant, own, listed, self._node.runtime)
        self._size_files.write(grant)
        edits = edits.plus(self._size_files.edits_for(grant))
        if not grant.library:
            return edits
        self._enforcer.preload.prepare(grant)
        on_gke = any(mount.container_path == GKE_DRIVER_IN_CONTAINER for mount in edits.mounts)
        return edits.plus(self._enforcer.preload.edits_for(grant, on_gke=on_gke))

    def before_start(self, grants: list[Grant]) -> None:
        """Renews a container's files before each start. `grants` are all that may be its own.

        Raises InvalidError where the container must wait. The kubelet then tries again.
        """
        if grants:
            self._check_gpus(grants[-1])
        self._size_files.write(*grants)
        self._enforcer.before_start(grants)

    def check_handover(self, grant: Grant) -> None:
        """Raises InvalidError while `edits_for` would leave out a GPU, as early after a reboot.

        The kubelet keeps its first answer for a claim, but tries again after a refusal.
        """
        self._check_gpus(grant)
        survey, outage = self._reconciler.monitor.survey, self._reconciler.monitor.outage
        gpus = {held.gpu for held in grant.slices}
        if unlisted := gpus - survey.readings.keys():
            raise InvalidError(outage.message if outage else f"GPU {min(unlisted)} does not answer")
        cdi_names = self._injector.cdi_names(survey.cards, self._node.runtime)
        obstacle = self._injector.obstacle([c for c in survey.cards if c.uuid in gpus], cdi_names)
        if obstacle and obstacle.type == RUNTIME_NOT_READY:
            raise InvalidError(obstacle.message)

    def _check_gpus(self, grant: Grant) -> None:
        if obstacle := self._obstacle_to(grant):
            raise InvalidError(f"{obstacle}; the container starts once it is back")

    def _obstacle_to(self, grant: Grant) -> str:
        """Why the container must wait. One that has run before may restart on a faulty GPU."""
        monitor, users = self._reconciler.monitor, self._checkpoint.users(self._node.live_pods)
        has_run = bool(cgroups.containers_of(users.get(grant.key, ())))
        faults = self._reconciler.faults.affecting(self._reconciler.cards)
        for held in grant.slices:
            fault = faults.get(held.gpu)
            if fault and not has_run:
                return f"GPU {held.gpu} is out of service: {fault.reason}"
            if not monitor.outage and (gone := absence.of(held.gpu, monitor.survey, fault)):
                return f"GPU {held.gpu} {gone.value}"
        return ""
