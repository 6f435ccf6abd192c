"""What the auditor reads: pods as the API server stores them, and what the kubelets were told.

Like the rest of the auditor, this uses the documented formats and none of the product's code.
"""

import collections
import json
from typing import NamedTuple

HOSTNAME, ZONE = "kubernetes.io/hostname", "topology.kubernetes.io/zone"
RACK = "soak.test/rack"
CPUS = 64  # Of each node.
NICS = 2  # Of each node.
CLAIM = "soak.test/claim"  # The annotation that tells the auditor what a pod's claim is for.
POOL = "big"  # Both the pool, and the label of its nodes.
MIN_RUNTIME_S = {"default": 3}
IDLE_AFTER_S = {"research": 3}
WORKS = "soak.test/works"  # The label of a pod whose container `main` computes. Others are idle.
WORKING_MIB = 300  # What that container uses of each of its GPUs.
TRACKING = "batch.kubernetes.io/job-tracking"
AGENTS = "vgpu-system"  # The namespace of their pods.
WITH_MIG = "A100-40GB in MIG mode"
INSTANCES = {"3g.20gb": (49, 42, 493), "2g.10gb": (24, 28, 285), "1g.5gb": (12, 14, 142)}
"""Those of that GPU, with their percent of its memory and of its compute, and their charge."""


class Gpu(NamedTuple):
    """Where a GPU is, and how much it has."""

    node: str
    mib: int
    slots: int
    pool: str
    profile: str = ""  # That of a MIG instance.

    def charge(self, mib, cores):
        """The larger of its shares of the whole GPU, in thousandths."""
        if self.profile:
            return INSTANCES[self.profile][2]
        return max(-(-1000 * mib // self.mib), 10 * cores)


class Queue(NamedTuple):
    """A queue's place in the tree, and its limits."""

    parent: str = ""
    limit: int | None = None  # In thousandths of a GPU.
    pool_limit: int | None = None


class Rules(NamedTuple):
    """What the cluster has, and what its tenants may use."""

    gpus: dict[str, Gpu]
    nodes: dict[str, dict[str, str]]  # Their labels.
    queues: dict[str, Queue]
    quotas_mib: dict[str, int]

    def domain(self, node, key):
        return self.nodes[node][key]

    def path(self, queue):
        return [queue, *self.path(self.queues[queue].parent)] if queue else []

    def charge(self, load, pool=None):
        return sum(
            self.gpus[gpu].charge(load[gpu, "mib"], load[gpu, "cores"])
            for gpu in {gpu for gpu, _ in load}
            if pool in (None, self.gpus[gpu].pool)
        )


class Ask(NamedTuple):
    """What one container asks of each of its GPUs."""

    count: int
    mib: int
    percent: int
    cores: int
    mig: str = ""

    def may_have(self, gpu):
        if not gpu.profile:
            return self.mig in ("", "none")
        if self.mig == gpu.profile and not self.mib and self.percent == self.cores == 100:
            return True
        percent, cores, _ = INSTANCES[gpu.profile]
        is_wanted = self.mig in ("any", gpu.profile) or (not self.mig and self.count == 1)
        has_memory = self.mib <= gpu.mib if self.mib else self.percent <= percent
        return is_wanted and has_memory and self.cores <= cores

    def slice_on(self, uuid, gpu):
        if gpu.profile:
            return Slice(uuid, gpu.mib, 100)
        return Slice(uuid, self.mib or gpu.mib * self.percent // 100, self.cores)


class Claim(NamedTuple):
    """What a pod's claim asks for: a slice for its container `main`, a network card, or both."""

    mib: int
    nic: bool
    shared: str = ""  # Its name, where it is not the pod's alone.


class Slice(NamedTuple):
    """What one container has of one GPU."""

    gpu: str
    mib: int
    cores: int


class Term(NamedTuple):
    """The pods that a rule is about, and the label of nodes by which it groups them."""

    namespace: str
    labels: dict[str, str]
    key: str

    def selects(self, pod):
        return pod.namespace == self.namespace and self.labels.items() <= pod.labels.items()


class Sent(NamedTuple):
    """A Binding as it left an operator."""

    uid: str
    node: str
    at: float
    heard_until: float  # The operator has had time to hear of all that happened before this.


class Admission(NamedTuple):
    """A kubelet's record of one pod."""

    node: str
    uid: str
    environments: dict[str, dict[str, str]]
    beside: tuple[str, ...]  # The pods that it was running at that moment.

    @property
    def slices(self):
        keys = "VGPU_GPUS", "VGPU_MEMORY_MIB", "VGPU_CORES"
        return {
            name: [
                Slice(gpu, int(mib), int(cores))
                for gpu, mib, cores in zip(*(env[key].split(",") for key in keys), strict=True)
            ]
            for name, env in self.environments.items()
        }


class Pod:
    """One version of a pod."""

    def __init__(self, body):
        metadata, spec, status = body["metadata"], body["spec"], body.get("status", {})
        labels, annotations = metadata.get("labels", {}), metadata.get("annotations", {})
        self.uid, self.name = metadata["uid"], metadata["name"]
        self.namespace = metadata["namespace"]
        self.labels = labels
        self.is_foreign = spec["schedulerName"] != "vgpu"
        self.only_on = spec.get("nodeSelector", {}).get(HOSTNAME)
        self.job = labels.get("batch.kubernetes.io/job-name")
        self.index = labels.get("batch.kubernetes.io/job-completion-index")
        self.works = WORKS in labels
        self.is_movable = annotations.get("vgpu.io/movable") == "true"
        self.wanted_mib = int(annotations.get("vgpu.io/resize", "main=0Mi")[5:-2])
        self.cpus = sum(int(_limits_of(each).get("cpu", 0)) for each in spec["containers"])
        self.priority = spec.get("priority", 0)
        self.gated = bool(spec.get("schedulingGates"))
        self.finalizers = metadata.get("finalizers", [])
        self.nominated = status.get("nominatedNodeName")
        self.affinity = self._required(spec, "podAffinity")
        self.anti_affinity = self._required(spec, "podAntiAffinity")
        constraints = spec.get("topologySpreadConstraints", ())
        self.spreads = [(self._term(each), each["maxSkew"]) for each in constraints]
        self.queue = labels.get("vgpu.io/queue", "default")
        self.gang = labels.get("vgpu.io/gang")
        self.gang_min = int(annotations.get("vgpu.io/gang-min", 0))
        self.topology = annotations.get("vgpu.io/gang-topology")
        self.has_a_wish = "vgpu.io/gang-topology-preferred" in annotations
        self.pool = annotations.get("vgpu.io/pool")
        self.node = spec.get("nodeName")
        self.phase = status.get("phase", "Pending")
        self.admitted = "startTime" in status
        self.message = status.get("message", "")
        self.terminating = "deletionTimestamp" in metadata
        conditions = {each["type"]: each for each in status.get("conditions", ())}
        self.evicted = "DisruptionTarget" in conditions
        self.is_refused = conditions.get("PodScheduled", {}).get("status") == "False"
        self.resize_answer = conditions.get("vgpu.io/Resized", {}).get("reason")
        early = spec.get("initContainers", [])
        asks = {c["name"]: ask for c in early + spec["containers"] if (ask := _ask_of(c))}
        self.claim = Claim(**json.loads(annotations[CLAIM])) if CLAIM in annotations else None
        if self.claim and self.claim.mib:
            asks["main"] = Ask(1, self.claim.mib, 0, 0)
        mig = annotations.get("vgpu.io/mig", "")
        self.asks = {name: ask._replace(mig=mig) for name, ask in asks.items()}
        self._phases = _phases_of(early, spec["containers"])
        record = json.loads(annotations.get("vgpu.io/slices", "{}"))
        self.slices = slices_in(record)
        self.replaces = record.get("replaces")

    @property
    def rules(self):
        """The names of its rules about other pods."""
        kinds = {"affinity": self.affinity, "anti-affinity": self.anti_affinity}
        return [name for name, terms in (kinds | {"spread": self.spreads}).items() if terms]

    @property
    def booking(self):
        """What it has in common with the pods that share its slices, and with no other."""
        shared = self.claim and self.claim.shared
        return (shared, *self.slices.get("main", ())) if shared else self.uid

    @property
    def has_nic(self):
        return bool(self.claim and self.claim.nic)

    @property
    def holds(self):
        return bool(self.node) and self.phase not in ("Succeeded", "Failed")

    @property
    def stays(self):
        return self.holds and not self.terminating

    @property
    def waits(self):
        return not self.node and not self.terminating

    @property
    def waits_to_grow(self):
        return self.stays and any(s.mib < self.wanted_mib for s in self.slices.get("main", ()))

    def load(self, slices):
        """By GPU and measure, the most that it takes at any time."""
        peak = collections.Counter()
        for phase in self._phases:
            peak |= load_of(each for name in phase for each in slices.get(name, ()))
        return peak

    def _required(self, spec, kind):
        rules = spec.get("affinity", {}).get(kind, {})
        return list(
            map(self._term, rules.get("requiredDuringSchedulingIgnoredDuringExecution", ()))
        )

    def _term(self, body):
        return Term(self.namespace, body["labelSelector"]["matchLabels"], body["topologyKey"])


class Fence(NamedTuple):
    """The load that is kept on one node for a pod that waits to be bound, or to grow."""

    owner: Pod
    node: str
    load: collections.Counter


def slices_in(record):
    return {
        name: [Slice(each["gpu"], each["memoryMiB"], each.get("cores", 0)) for each in held]
        for name, held in record.get("containers", {}).items()
    }


def load_of(slices):
    load = collections.Counter()
    for gpu, mib, cores in slices:
        load.update({(gpu, "mib"): mib, (gpu, "cores"): cores, (gpu, "slots"): 1})
        load[gpu, "exclusive"] += cores == 100
    return load


def mib_of(load):
    return sum(amount for (_, measure), amount in load.items() if measure == "mib")


def excess(load, uuid, gpu):
    """What is wrong with this load on one GPU, if anything."""
    for measure, most in ("mib", gpu.mib), ("cores", 100), ("slots", gpu.slots):
        if load[uuid, measure] > most:
            return f"{load[uuid, measure]} {measure} of {most}"
    return "a whole GPU is shared" if load[uuid, "exclusive"] and load[uuid, "slots"] > 1 else ""


def _limits_of(container):
    return container.get("resources", {}).get("limits", {})


def _ask_of(container):
    limits = _limits_of(container)
    if "vgpu.io/gpu" not in limits:
        return None
    memory = limits.get("vgpu.io/memory", "0Mi")
    mib = int(memory[:-2]) * {"Mi": 1, "Gi": 1024}[memory[-2:]]
    percent = int(limits.get("vgpu.io/memory-percent", 0))
    cores = int(limits.get("vgpu.io/cores", 0 if mib or percent else 100))
    return Ask(int(limits["vgpu.io/gpu"]), mib, percent or cores, cores)


def _phases_of(early, containers):
    phases, sidecars = [], []
    for container in early:
        if container.get("restartPolicy") == "Always":
            sidecars.append(container["name"])
        else:
            phases.append([*sidecars, container["name"]])
    return [*phases, sidecars + [container["name"] for container in containers]]
