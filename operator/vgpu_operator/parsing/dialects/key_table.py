"""What becomes of each key that HAMi, Volcano, Koordinator and KAI know on a pod or its owner.

A key that requires or protects something that we cannot give is refused. One that only states a
wish, or is meant for a program that may still run beside us, gets a warning.
"""

import enum
from typing import Literal, NamedTuple

Kind = Literal["resource", "variable", "label or annotation"]


class Fate(enum.Enum):
    """What we do about a key."""

    TRANSLATED = enum.auto()  # A dialect turns it into our words, and judges its value.
    HONOURED = enum.auto()  # It is read as it stands, or asks for what we do anyway.
    STATE = enum.auto()  # A program wrote it for itself.
    WARNED = enum.auto()
    REFUSED = enum.auto()


class Row(NamedTuple):
    """Keys that share a fate. The first row that matches both a key and its value decides."""

    fate: Fate
    keys: tuple[str, ...]  # A star stands for any text.
    reason: str = ""  # What a refused key asks for, or why a key has no effect.
    cure: str = "remove it"
    values: str = ""  # A regular expression that is searched for in the value, in any case.
    kind: Kind = "label or annotation"


def _under(prefix: str, names: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in names.split())


_NVIDIA, _HAMI, _VOLCANO, _KAI = "nvidia.com/", "hami.io/", "volcano.sh/", "kai.scheduler/"
_KOORDINATOR = "koordinator.sh/"
_SCHEDULING = "scheduling.koordinator.sh/"
_GANG = "gang.scheduling.koordinator.sh/"
_MATCH_POLICY = (f"{_GANG}match-policy", "pod-group.scheduling.sigs.k8s.io/match-policy")
_CONTAINER = "nvidia.com/container.*."
_NO_PRIORITY = "slices on one GPU are throttled alike"

NODE_POOL = (f"{_KAI}node-pool", "runai/node-pool")

THEIR_PREFIXES = (
    r"([^/]*\.)?(hami\.io|volcano\.sh|koordinator\.sh|kai\.scheduler|run\.ai)/"
    r"|(nvidia\.com|runai|pod-group\.scheduling\.sigs\.k8s\.io)/|gpu[-_]?fraction|gpu-memory\."
)
"""A regular expression for the start of those projects' keys, known to us or not."""

_RESOURCES = (
    Row(
        Fate.TRANSLATED,
        _under(_NVIDIA, "gpu gpumem gpumem-percentage gpucores mig-*")
        + _under(_VOLCANO, "vgpu-number vgpu-memory vgpu-memory-percentage vgpu-cores")
        + _under(_KOORDINATOR, "gpu gpu.shared gpu-memory gpu-memory-ratio gpu-core"),
    ),
    Row(Fate.HONOURED, _under("kubernetes.io/", "batch-cpu batch-memory mid-cpu mid-memory")),
    Row(Fate.WARNED, ("nvidia.com/priority",), _NO_PRIORITY),
    Row(
        Fate.REFUSED, ("nvidia.com/gpu.shared",), "time-slicing or MPS without an amount of memory"
    ),
    Row(
        Fate.REFUSED,
        _under(_KOORDINATOR, "rdma fpga") + _under("kubernetes.io/", "rdma fpga"),
        "RDMA or an FPGA from Koordinator",
    ),
    Row(
        Fate.REFUSED,
        _under("kubernetes.io/", "gpu gpu-core gpu-memory gpu-memory-ratio"),
        "GPUs under Koordinator's former name",
        f"begin the name with {_KOORDINATOR}",
    ),
    Row(
        Fate.REFUSED,
        _under(_VOLCANO, "gpu-number gpu-memory"),
        "Volcano's older kind of sharing",
        "write volcano.sh/vgpu-number and volcano.sh/vgpu-memory instead",
    ),
    Row(
        Fate.REFUSED,
        _under(_KOORDINATOR, "batch-cpu batch-memory"),
        "spare capacity under Koordinator's former name",
        "begin the name with kubernetes.io/",
    ),
)

# container_env.py judges the variables that could widen a slice, whoever wrote the pod.
_VARIABLES = (Row(Fate.WARNED, ("CUDA_TASK_PRIORITY",), _NO_PRIORITY),)

_REQUESTS = (
    Row(
        Fate.TRANSLATED,
        _under(_NVIDIA, "use-gputype nouse-gputype use-gpuuuid nouse-gpuuuid numa-bind vgpu-mode")
        + _under(_HAMI, "node-scheduler-policy gpu-scheduler-policy")
        + _under(_VOLCANO, "vgpu-use-gpuuuid vgpu-nouse-gpuuuid vgpu-mode vgpu-podgroup-policy")
        + _under(_SCHEDULING, "device-allocate-hint device-joint-allocate gpu-partition-spec")
        + _under("gpu-", "memory memory.limit fraction fraction.limit")
        + _under("gpu-fraction-", "num-devices container-name")
        + _under(_CONTAINER, "gpu-memory.request gpu-memory.limit")
        + ("kai.scheduler/container.*.gpu-memory.portion.limit", "mps"),
    ),
    Row(Fate.HONOURED, (f"{_CONTAINER}gpu-compute.mode",), values="^time-slicing$"),
    Row(Fate.HONOURED, (f"{_KOORDINATOR}gpu-isolation-provider",), values="^HAMi-core$"),
    Row(Fate.STATE, _under(_CONTAINER, "gpus.devices gpu-compute.portion")),
    Row(Fate.WARNED, (f"{_HAMI}device-scoring-weights",), "packing needs no weights"),
    Row(Fate.REFUSED, (f"{_CONTAINER}gpu-compute.*",), "compute that MPS shares out"),
    Row(
        Fate.REFUSED,
        ("nvidia.com/container.*", "kai.scheduler/container.*", "gpu-memory.*", "gpu-fraction.*"),
        "an unknown kind of GPU fraction",
        "write nvidia.com/container.NAME.gpu-memory.request or .limit",
    ),
)

_GANGS_AND_QUEUES = (
    Row(
        Fate.HONOURED,
        _under("scheduling.volcano.sh/", "group-name group-min-member group-min-resources")
        + _under("", "scheduling.volcano.sh/queue-name scheduling.k8s.io/group-name")
        + _under(_VOLCANO, "queue-name task-spec")
        # A gang that waits holds nothing, so it needs no timeout and no count of all its pods.
        + _under(_GANG, "name min-available total-number waiting-time")
        + _under("pod-group.scheduling.sigs.k8s.io/", "name min-available")
        + _under("", "pod-group.scheduling.sigs.k8s.io quota.scheduling.koordinator.sh/name")
        + _under(_KAI, "queue subgroup-name batch-min-member skip-podgrouper")
        + _under("", "pod-group-name"),
    ),
    Row(Fate.HONOURED, (f"{_GANG}mode",), values="^Strict$"),
    Row(Fate.WARNED, (f"{_GANG}mode",), "a gang that waits holds nothing"),
    Row(Fate.HONOURED, _MATCH_POLICY, values="^(once-satisfied|waiting-and-running)$"),
    Row(Fate.REFUSED, _MATCH_POLICY, "a gang's size to be reached again by its later pods"),
    Row(
        Fate.REFUSED,
        (f"{_GANG}groups",),
        "several gangs to start together",
        "give all their pods one gang's name, and the sum of their sizes",
        values=",",
    ),
    Row(Fate.WARNED, (f"{_GANG}groups",), "each gang is placed on its own"),
    Row(Fate.WARNED, ("runai/queue",), f"KAI's key is now {_KAI}queue"),
    Row(
        Fate.REFUSED,
        ("scheduling.volcano.sh/queue-allocation-gate",),
        "a scheduling gate that only Volcano lifts",
        values="^true$",
    ),
    Row(Fate.HONOURED, ("scheduling.volcano.sh/queue-allocation-gate",)),
)

_PRIORITIES_AND_EVICTION = (
    Row(
        Fate.REFUSED,
        (f"{_KAI}preemptibility",),
        "protection of a gang's core alone",
        "write preemptible or non-preemptible",
        values="^semi-",
    ),
    Row(
        Fate.HONOURED,
        (
            "priorityClassName",
            f"{_KAI}preemptibility",
            f"{_VOLCANO}preemptable",
            "quota.scheduling.koordinator.sh/preemptible",
            f"{_SCHEDULING}disable-preemptible",
        ),
    ),
    Row(
        Fate.REFUSED,
        _under(_KOORDINATOR, "priority priority-class"),
        "a priority beside Kubernetes' own",
        "set spec.priorityClassName instead",
    ),
    Row(
        Fate.REFUSED,
        (f"{_VOLCANO}task-priority", f"{_KAI}task-priority"),
        "an order among a gang's pods",
        "remove it, and raise the gang's size to cover the pods that must run",
    ),
    Row(Fate.HONOURED, (f"{_SCHEDULING}preemption-policy",), values="^PreemptLowerPriority$"),
    Row(
        Fate.REFUSED,
        (f"{_SCHEDULING}preemption-policy",),
        "a preemption policy beside Kubernetes' own",
        "set preemptionPolicy in the pod's PriorityClass instead",
    ),
    Row(
        Fate.HONOURED, (f"{_KAI}preemption-delay", f"{_VOLCANO}cooldown-time"), values="^0+[hms]?$"
    ),
    Row(
        Fate.REFUSED,
        (f"{_KAI}preemption-delay",),
        "a wait before it evicts others",
        "remove it, and to evict nobody, use a PriorityClass with preemptionPolicy: Never",
    ),
    Row(
        Fate.REFUSED,
        (f"{_VOLCANO}cooldown-time",),
        "a time in which it is not evicted",
        f'remove it, and for protection, set {_VOLCANO}preemptable: "false"',
    ),
    Row(
        Fate.REFUSED,
        _under(_VOLCANO, "jdb-min-available jdb-max-unavailable"),
        "Volcano's own disruption budget",
        "write a PodDisruptionBudget instead",
    ),
    Row(
        Fate.REFUSED,
        (f"{_KAI}staleness-grace-period",),
        "its own time until a short gang is evicted",
        "remove it, and to keep a short gang, write a PodDisruptionBudget",
    ),
    Row(
        Fate.WARNED,
        (f"{_VOLCANO}sla-waiting-time", "sla-waiting-time"),
        "room is kept for any request that has starved for five minutes",
    ),
    Row(Fate.WARNED, (f"{_VOLCANO}revocable-zone",), "no node is lent by the hour"),
)

_PLACES = (
    Row(Fate.HONOURED, NODE_POOL),
    Row(
        Fate.REFUSED,
        (f"{_KAI}node-pools",),
        "a choice among node pools",
        "name one in the annotation vgpu.io/pool, or remove it to use any",
    ),
    Row(
        Fate.HONOURED,
        _under(_KAI, "topology topology-required-placement topology-preferred-placement")
        + _under(_GANG, "network-topology-spec"),
    ),
    Row(
        Fate.REFUSED,
        _under(f"{_KAI}segment-topology-", "required-placement preferred-placement")
        + _under("kueue.x-k8s.io/podset-slice-", "required-topology required-topology-constraints"),
        "each segment of a gang to be kept in one rack or zone",
        "make each segment a gang, with the annotation vgpu.io/gang-topology",
    ),
    Row(
        Fate.REFUSED,
        _under(f"{_VOLCANO}network-topology-", "mode highest-tier highest-tier-allowed"),
        "a tier of Volcano's HyperNodes by its number",
        "name that tier's node label in vgpu.io/gang-topology or vgpu.io/gang-topology-preferred",
    ),
    Row(
        Fate.REFUSED,
        (f"{_SCHEDULING}network-topology-selector",),
        "a place that Koordinator has kept in its network topology",
        "choose one with a nodeSelector instead",
    ),
    Row(
        Fate.WARNED,
        (*_under(_KAI, "segment-size pod-index-label"), f"{_GANG}network-topology-index"),
        "a gang is kept together as a whole, and not by segment or by rank",
    ),
    Row(Fate.HONOURED, (f"{_SCHEDULING}reservation-ignored",)),
    Row(Fate.HONOURED, (f"{_SCHEDULING}operating-mode",), values="^Runnable$"),
    Row(
        Fate.REFUSED,
        _under(_SCHEDULING, "reservation-affinity exact-match-reservation")
        + _under(_SCHEDULING, "operating-mode reservation-owners"),
        "a reservation",
        "remove it, and make a VGPUReservation for the pod's queue",
    ),
    Row(
        Fate.WARNED,
        _under("pod.koordinator.sh/", "is-pre-allocatable pre-allocatable-priority"),
        "a VGPUReservation takes no running pod over",
    ),
    Row(Fate.HONOURED, (f"{_VOLCANO}numa-topology-policy",), values="^none$"),
    Row(
        Fate.REFUSED,
        (f"{_VOLCANO}numa-topology-policy", f"{_SCHEDULING}numa-topology-spec"),
        "CPUs on one NUMA node",
        "select nodes whose kubelet has that topologyManagerPolicy instead",
        values="restricted|single-numa-node|SingleNUMANode(?!Exclusive)|required",
    ),
    Row(
        Fate.REFUSED,
        (f"{_KOORDINATOR}qosClass", f"{_SCHEDULING}resource-spec"),
        "CPUs of its own from Koordinator's scheduler",
        "select nodes whose kubelet has cpuManagerPolicy: static instead",
        values="^LS[ER]$|requiredCPUBindPolicy",
    ),
    Row(
        Fate.WARNED,
        (
            f"{_VOLCANO}numa-topology-policy",
            *_under(_SCHEDULING, "numa-topology-spec resource-spec"),
        ),
        "the kubelet alone chooses the CPUs",
    ),
    Row(
        Fate.REFUSED,
        ("pod.koordinator.sh/replace-resources",),
        "its resources to be counted under other names",
    ),
    Row(
        Fate.WARNED,
        _under(_VOLCANO, "task-topology-* resource-strategy-*")
        + _under(_SCHEDULING, "load-estimated-* scheduling-hint"),
        "nodes are ranked by GPU packing, and by the pod's preferred affinity",
    ),
)

_FOR_OTHER_PROGRAMS = (
    Row(
        Fate.WARNED,
        (f"{_HAMI}webhook", f"{_SCHEDULING}scheduler-name"),
        "only the label vgpu.io/adopt=false leaves a pod to its old stack",
    ),
    Row(
        Fate.WARNED,
        _under(_VOLCANO, "qos-level enable-quota-burst quota-burst-time network-bandwidth-rate")
        + _under(_VOLCANO, "resource-group resource-group-job-role")
        + _under(_KOORDINATOR, "qosClass cpuBurst *QOS core-sched-* oom-score-adj* evict*")
        + _under(_KOORDINATOR, "enable-colocation binding-admission-bypass")
        + _under("pod.koordinator.sh/", "mutating-update skip-enhanced-validation")
        + (f"{_SCHEDULING}eviction-cost", "node.koordinator.sh/resctrl")
        + ("runtimeproxy.koordinator.sh/skip-hookserver",),
        "it is for that project's own node agent, descheduler or webhook, if that still runs",
    ),
)

_STATE = Row(
    Fate.STATE,
    _under(_HAMI, "vgpu-devices-* vgpu-mig-allocations vgpu-node vgpu-time bind-*")
    + _under(_NVIDIA, "last-applied-hash gpu-driver-upgrade-* gpu-operator.* gpu.deploy.* dynamo-*")
    + _under(_VOLCANO, "job-* task-index template-uid partition-id cronjob-* createdBy*")
    + _under(_VOLCANO, "controller-out-of-sync colocation-config* scheduling-priority*")
    + _under(_VOLCANO, "vgpu-ids-new vgpu-node vgpu-time devices-to-allocate bind-*")
    + _under(_VOLCANO, "gpu-index predicate-time topology-decision")
    + _under(_SCHEDULING, "device-allocated gpu-minors bind-* resource-status soft-eviction")
    + _under(_SCHEDULING, "reservation-allocated reservation-current-owner")
    + (f"{_GANG}timeout", "node.koordinator.sh/extended-resource-spec")
    + _under("", "internal.scheduling.koordinator.sh/* descheduler.koordinator.sh/*")
    + _under(_KAI, "top-owner-metadata *-timestamp numa-placement-*")
    + ("runai/shared-gpu-configmap", "run.ai/karta-*"),
)

ROWS = (
    *(row._replace(kind="resource") for row in _RESOURCES),
    *(row._replace(kind="variable") for row in _VARIABLES),
    *_REQUESTS,
    *_GANGS_AND_QUEUES,
    *_PRIORITIES_AND_EVICTION,
    *_PLACES,
    *_FOR_OTHER_PROGRAMS,
    _STATE,
)
