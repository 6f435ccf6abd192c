"""What Kueue cannot do for slices."""

from vgpu_operator.parsing import topologies
from vgpu_operator.parsing.conventions import KUEUE, first
from vgpu_operator.parsing.workloads import Keys

TOPOLOGY_MODE = (
    "Kueue's topology mode chooses nodes by their totals, so it takes slots for GPUs and finds no "
    "nvidia.com/gpu; use a ResourceFlavor without topologyName, and vgpu.io/gang-topology"
)

_TOPOLOGY_REQUESTS = (
    *topologies.KUEUE,
    "kueue.x-k8s.io/podset-slice-required-topology",
    "kueue.x-k8s.io/podset-unconstrained-topology",  # Kueue adds it to a pod that has no other.
)


def chooses_its_node(pod: Keys) -> bool:
    """Kueue admits a pod with such a key only in its topology mode."""
    return bool(first(pod, KUEUE.queue) and first(pod, _TOPOLOGY_REQUESTS))
