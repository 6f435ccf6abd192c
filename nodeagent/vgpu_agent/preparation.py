"""Prepares a container's slices. A plugin of the kubelet needs nothing else to deliver them."""

from vgpu_agent.enforcement.enforcer import Enforcer
from vgpu_agent.gpus import absence
from vgpu_agent.host import GKE_DRIVER_IN_CONTAINER
from vgpu_agent.node.view import NodeView
from vgpu_agent.reconciler import Reconciler
from vgpu_agent.slices import checks
from vgpu_agent.slices.checkpoint import Checkpoint, Grant
from vgpu_agent.slices.container_edits import ContainerEdits
from vgpu_agent.slices.injection import Injector
from vgpu_agent.slices.size_files import SizeFiles
from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod


class Preparer:
    """Takes a container from its pod's annotation to its start, in three steps."""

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
        admitted = self._checkpoint.admitted_besides(pod, self._node.live_pods)
        checks.check_room(pod, admitted, self._reconciler.allocatable.ceiling_mib)
        declined = pod.metadata.annotations.get(names.PRELOAD, "").strip().casefold() == "false"
        library = "" if ask.whole or declined else self._enforcer.levels.library_for(held)
        return Grant(
            uid=pod.metadata.uid,
            pod=pod.key,
            container=container,
            slots=frozenset(),
            slices=held,
            whole=ask.whole,
            library=library,
            is_seeded=self._enforcer.preload.seeds_for(library),
        )

    def prepare(self, grant: Grant) -> ContainerEdits:
        """Records the grant, makes its files, and returns what the runtime must add."""
        self._checkpoint.add(grant)
        self._node.changes.notify()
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
        """Comes before each start of a container, with every grant that may be its own.

        It raises InvalidError where the container must wait. The kubelet then tries again.
        """
        if grants and (obstacle := self._obstacle_to(grants[-1])):
            raise InvalidError(f"{obstacle}; the container starts once it is back")
        self._size_files.write(*grants)
        self._enforcer.before_start(grants)

    def _obstacle_to(self, grant: Grant) -> str:
        """A container that has run before may start again on a faulty GPU that is still there."""
        monitor, pod = self._reconciler.monitor, self._node.pods.items.get(grant.uid)
        statuses = pod.status.containers if pod else ()
        has_run = any(each.name == grant.container and each.container_id for each in statuses)
        for held in grant.slices:
            fault = self._reconciler.faults.by_gpu.get(held.gpu)
            if fault and not has_run:
                return f"GPU {held.gpu} is out of service: {fault.reason}"
            if not monitor.outage and (gone := absence.of(held.gpu, monitor.survey, fault)):
                return f"GPU {held.gpu} {gone.value}"
        return ""
