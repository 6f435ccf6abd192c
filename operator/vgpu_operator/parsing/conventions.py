"""The keys by which each project names a pod's gang and queue."""

from typing import NamedTuple

from vgpu_api import names
from vgpu_operator.parsing.workloads import LWS, Keys


class GroupKind(NamedTuple):
    """A resource that describes a gang."""

    api_group: str
    plural: str = "podgroups"

    def key(self, namespace: str, name: str) -> str:
        return f"{self.plural}.{self.api_group} {namespace}/{name}"


class Convention(NamedTuple):
    """One project's keys. Each is looked for among the labels, and then the annotations."""

    gang: tuple[str, ...]
    size: tuple[str, ...] = ()
    queue: tuple[str, ...] = ()
    group: GroupKind | None = None
    role: tuple[str, ...] = ()


OURS = Convention((names.GANG,), (names.GANG_MIN,), (names.QUEUE,))
VOLCANO = Convention(
    ("scheduling.k8s.io/group-name", "scheduling.volcano.sh/group-name"),
    ("scheduling.volcano.sh/group-min-member",),
    ("scheduling.volcano.sh/queue-name", "volcano.sh/queue-name"),
    GroupKind("scheduling.volcano.sh"),
    ("volcano.sh/task-spec",),
)
KAI = Convention(
    ("pod-group-name",),
    queue=("kai.scheduler/queue",),
    group=GroupKind("scheduling.run.ai"),
    role=("kai.scheduler/subgroup-name",),
)
KUEUE = Convention(
    ("kueue.x-k8s.io/pod-group-name",),
    ("kueue.x-k8s.io/pod-group-total-count",),
    ("kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/local-queue-name"),
)
KUBERNETES = Convention(
    ("spec.schedulingGroup.podGroupName",), group=GroupKind("scheduling.k8s.io")
)

# The first that names a gang wins.
CONVENTIONS = (
    OURS,
    VOLCANO,
    Convention(("scheduling.x-k8s.io/pod-group",), group=GroupKind("scheduling.x-k8s.io")),
    Convention(
        (
            "pod-group.scheduling.sigs.k8s.io",
            "pod-group.scheduling.sigs.k8s.io/name",
            "gang.scheduling.koordinator.sh/name",
        ),
        (
            "gang.scheduling.koordinator.sh/min-available",
            "pod-group.scheduling.sigs.k8s.io/min-available",
        ),
        ("quota.scheduling.koordinator.sh/name",),
        GroupKind("scheduling.sigs.k8s.io"),
    ),
    KAI,
    KUEUE,
    Convention((f"{LWS}/group-key",), (f"{LWS}/size",)),
    KUBERNETES,
)
GROUP_KINDS = tuple(convention.group for convention in CONVENTIONS if convention.group)


def first(given: Keys, keys: tuple[str, ...]) -> str:
    return next((value for key in keys if (value := given.get(key, "").strip()[:253])), "")


def naming_a_gang(given: Keys) -> Convention | None:
    return next((each for each in CONVENTIONS if first(given, each.gang)), None)
