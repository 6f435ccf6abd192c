"""Finds what Kueue would miscount or misplace."""

from collections.abc import Callable, Collection, Iterable, Iterator

from vgpu_api import names
from vgpu_api.k8s import pods
from vgpu_api.k8s.objects import Model, Object
from vgpu_cli.check.drafts import Draft
from vgpu_operator.parsing import kueue
from vgpu_operator.parsing.conventions import KUEUE, first

_COUNTED_AFTER_THE_WEBHOOK = ("Pod", "Deployment")
_COUNTS = (names.GPU, "nvidia.com/gpu", "volcano.sh/vgpu-number", "koordinator.sh/gpu.shared")


class _Named(Model, frozen=True):
    """A flavor in a ClusterQueue."""

    name: str = ""


class _ResourceGroup(Model, frozen=True):
    """Some resources of a ClusterQueue, which share their flavors."""

    flavors: tuple[_Named, ...] = ()


class _Spec(Model, frozen=True):
    """The fields that lead from a LocalQueue to a topology, one for each kind."""

    cluster_queue: str = ""
    resource_groups: tuple[_ResourceGroup, ...] = ()
    topology_name: str = ""


class KueueObject(Object, frozen=True):
    """A LocalQueue, a ClusterQueue or a ResourceFlavor."""

    spec: _Spec = _Spec()


class Kueue:
    """Kueue's queues and flavors among the inputs."""

    def __init__(self, of_kind: Callable[[str], Iterable[KueueObject]]) -> None:
        flavors = {f.metadata.name for f in of_kind("ResourceFlavor") if f.spec.topology_name}
        cluster_queues = {
            queue.metadata.name
            for queue in of_kind("ClusterQueue")
            for group in queue.spec.resource_groups
            if any(flavor.name in flavors for flavor in group.flavors)
        }
        self._in_topology_mode = {
            q.metadata.name for q in of_kind("LocalQueue") if q.spec.cluster_queue in cluster_queues
        }

    def warnings(self, draft: Draft, written: pods.Pod, served: Collection[str]) -> Iterator[str]:
        """`written` is the pod before the webhook, and `served` its containers that get GPUs."""
        keys = written.metadata.annotations | written.metadata.labels
        if not (served and (queue := first(keys, KUEUE.queue))):
            return
        if queue in self._in_topology_mode or kueue.chooses_its_node(keys):
            yield kueue.TOPOLOGY_MODE
        if draft.source.kind in _COUNTED_AFTER_THE_WEBHOOK:
            return
        for container in written.spec.all_containers:
            if container.name in served and container.requests.keys().isdisjoint(_COUNTS):
                yield (
                    f"Kueue reads the template as written, and counts no GPU for container "
                    f"{container.name}; write their number in its limits, as in {names.GPU}: 1"
                )
