"""What an autoscaler is to be told: the pods that need a node, and the nodes that are needed."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vgpu_api.k8s.pods import Toleration
from vgpu_api.k8s.selectors import Requirements
from vgpu_operator.core.model.pods import PodTerm

HOSTNAME = "kubernetes.io/hostname"


class StandIn(NamedTuple):
    """A pod that asks for a waiting pod's node, in terms that an autoscaler judges rightly."""

    uid: str  # That of its pod, or one that is made up for a pod that its gang will make.
    pod: str  # The UID of the pod that waits.
    key: str
    templates: tuple[str, ...]
    resources: tuple[tuple[str, int], ...]
    node_terms: tuple[Requirements, ...]  # A node must meet all the requirements of any one.
    tolerations: tuple[Toleration, ...] = ()
    affinity: tuple[PodTerm, ...] = ()
    anti_affinity: tuple[PodTerm, ...] = ()
    group: str = ""  # The label by which its terms select its peers.


class Marks(NamedTuple):
    """What an autoscaled node should say of itself."""

    template: str
    is_starting: bool = False
    kept: str = ""  # Why it may not be removed.

    @property
    def is_spare(self) -> bool:
        """It may be removed, so new pods go there only if they must."""
        return bool(self.template) and not (self.is_starting or self.kept)


class Outlook(NamedTuple):
    """The result of one review."""

    stand_ins: Sequence[StandIn] | None  # None where the whole review has failed.
    marks: Mapping[str, Marks]
    cpu_s: float = 0
    error: Exception | None = None
