"""The seeded mix of jobs."""

import copy
import itertools
import json
import random
from typing import NamedTuple

from tests.soak import claims
from tests.soak.records import (
    CLAIM,
    HOSTNAME,
    IDLE_AFTER_S,
    INSTANCES,
    POOL,
    RACK,
    WORKS,
    ZONE,
    Claim,
)
from tests.support import dra
from tests.support.builders import container, pod

FINALIZER = "soak.test/lingers"

_LEAVES = ("research", "serving", "batch", "default", "default")
_MANY_CPUS = 40
RESIZES_MIB = 256, 1000, 2048, 3500, 6000, 12_000, 14_000, 30_000


class Job(NamedTuple):
    """Some pods, and how their owner treats them."""

    name: str
    pods: list[dict]
    patience_s: float = 0
    gated_s: float = 0
    runs_s: float = 0
    ending: str = "force"
    replacement: dict | None = None  # For a member that the gang loses once it has started.
    claim: dict | None = None  # The ResourceClaim that its pods share.
    manifest: dict | None = None  # The Job from which the Job controller makes the pods.
    resizes: tuple[tuple[int, float], ...] = ()  # Each size, and how long it stands.


def mix(seed, nodes):
    dice, claiming = random.Random(f"jobs {seed}"), random.Random(f"claims {seed}")
    for name in map("j{}".format, itertools.count()):
        if dice.random() < 0.04:
            yield _foreign(name, dice.choice(nodes), dice)
        else:
            job = _ours(name, dice)
            if dra.IS_SERVED and claiming.random() < 0.2:
                job = _with_claims(job, claiming)
            yield _with_a_life(job, dice)


def _with_a_life(job, dice):
    """Some are real Jobs, some resize, and some run for long enough to be found idle."""
    first = job.pods[0]
    if not job.claim and dice.random() < 0.08:
        sizes = dice.choices(RESIZES_MIB, k=dice.randint(1, 3))
        job = job._replace(resizes=tuple((mib, dice.uniform(0.1, 8)) for mib in sizes))
    may_idle = first["metadata"]["labels"]["vgpu.io/queue"] in IDLE_AFTER_S and dice.random() < 0.2
    if may_idle:
        job = job._replace(runs_s=dice.uniform(6, 16))
    if (may_idle or job.resizes) and dice.random() < 0.4:
        for each in filter(None, [*job.pods, job.replacement]):
            each["metadata"]["labels"][WORKS] = "yes"
    are_alike = all(each["spec"]["containers"] == first["spec"]["containers"] for each in job.pods)
    if are_alike and not (job.gated_s or job.replacement) and dice.random() < 0.15:
        return job._replace(
            manifest=_manifest_of(job, dice), runs_s=job.runs_s + dice.uniform(0, 8)
        )
    return job


def _manifest_of(job, dice):
    metadata, count = job.pods[0]["metadata"], len(job.pods)
    labels, annotations = dict(metadata["labels"]), dict(metadata["annotations"])
    del labels["index"]
    if "vgpu.io/gang-topology" in annotations:  # Successors to a surplus could be a second core.
        count = int(annotations["vgpu.io/gang-min"])
    if dice.random() < 0.7:
        annotations["vgpu.io/movable"] = "true"
    template = {
        "metadata": {
            "labels": labels,
            "annotations": annotations,
            "finalizers": metadata.get("finalizers"),
        },
        "spec": job.pods[0]["spec"] | {"restartPolicy": "Never"},
    }
    mode = dice.choice(["Indexed", "NonIndexed"])
    spec = {"completionMode": mode, "completions": count, "parallelism": count}
    return {
        "metadata": {"name": job.name, "namespace": metadata["namespace"]},
        "spec": spec | {"template": template},
    }


def _with_claims(job, dice):
    """Its pods claim a network card beside their limits, or a slice in their place."""
    mib = dice.choice([0, *claims.SIZES_MIB])
    nic, is_shared = (
        not mib or dice.random() < 0.3,
        mib and len(job.pods) > 1 and dice.random() < 0.7,
    )
    wanted = Claim(mib, nic, job.name if is_shared else "")
    for each in filter(None, [*job.pods, job.replacement]):
        each["metadata"]["annotations"] = each["metadata"]["annotations"] | {
            CLAIM: json.dumps(wanted._asdict())
        }
        own = {"containers": [container()], "initContainers": []} if mib else {}
        each["spec"] = copy.deepcopy(each["spec"] | own)
        if is_shared:
            dra.naming(each, job.name)
        else:
            dra.naming(each, claims.template_of(mib, nic=nic), source="resourceClaimTemplateName")
    shared = dra.claim(job.name, claims.spec_of(mib, nic=nic))
    shared["metadata"]["namespace"] = job.pods[0]["metadata"]["namespace"]
    return job._replace(claim=shared if is_shared else None)


def _foreign(name, node, dice):
    """It is for kube-scheduler, and leaves too few CPUs for some of our pods."""
    spec = {"schedulerName": "default-scheduler", "nodeSelector": {HOSTNAME: node}}
    body = pod(f"{name}-00", container(cpu=_MANY_CPUS), spec=spec)
    return Job(name, [body], patience_s=10, runs_s=dice.uniform(5, 25))


def _ours(name, dice):
    containers, init = _containers(dice)
    labels, annotations, count = {"vgpu.io/queue": dice.choice(_LEAVES)}, {}, 1
    [rule] = dice.choices(list(_RULES), _RULES.values())
    if rule is not _follow_the_first and dice.random() < (0.4 if rule else 0.08):
        size = dice.randint(2, 4)
        labels["vgpu.io/gang"], annotations["vgpu.io/gang-min"] = name, str(size)
        count = size + dice.choice([0, 0, 2])
        # With that much surplus, a second core could start elsewhere while the first is evicted.
        if count < 2 * size and dice.random() < 0.5:
            annotations["vgpu.io/gang-topology"] = dice.choice([ZONE, RACK])
        # A gang whose rule cannot be met searches every set of racks, and holds up the run.
        if annotations.get("vgpu.io/gang-topology") != RACK and dice.random() < (
            0.05 if rule else 0.4
        ):
            annotations["vgpu.io/gang-topology-preferred"] = RACK
    elif rule or dice.random() < 0.05:
        count = dice.randint(2, 4)
    if dice.random() < 0.08:
        annotations["vgpu.io/pool"] = POOL
    elif count == 1 and dice.random() < 0.12:
        annotations["vgpu.io/mig"] = dice.choice(["any", "none", *INSTANCES])
    pods = _replicas(name, count, containers, init, labels, annotations)
    priority = dice.choice(["", "", "", "", "low", "high"])
    namespace = "metered" if dice.random() < 0.12 else "default"
    for each in pods:
        each["metadata"]["namespace"] = namespace
        each["spec"]["priorityClassName"] = priority
        _vary(each, dice)
    if rule:
        rule(pods, {"job": name}, dice.choice([HOSTNAME, ZONE]))
    replacement = None
    if "vgpu.io/gang" in labels and dice.random() < 0.4:
        replacement = copy.deepcopy(pods[0])
        replacement["metadata"]["name"] = f"{name}-again"
    gated_s = dice.uniform(0.1, 6) if dice.random() < (0.2 if count > 1 else 0.02) else 0
    if gated_s:
        _gate(pods[0])
    ending = dice.choice(["succeed", "delete", "force", "force"])
    patience_s, runs_s = dice.uniform(3, 25), dice.expovariate(1 / 1.5)
    return Job(name, pods, patience_s, gated_s, runs_s, ending, replacement)


def whole_gpus(name, count, queue):
    """The older half of its pods are gated."""
    pods = _replicas(name, count, [container(gpu=1)], [], {"vgpu.io/queue": queue}, {})
    for each in pods[: count // 2]:
        _gate(each)
    return Job(name, pods)


def _replicas(name, count, containers, init, labels, annotations):
    """As in an Indexed Job, each has a label of its own."""
    return [
        pod(
            f"{name}-{at:02}",
            *containers,
            init=init,
            labels=labels | {"job": name, "index": str(at)},
            annotations=annotations,
        )
        for at in range(count)
    ]


def _vary(body, dice):
    if dice.random() < 0.04:
        body["metadata"]["labels"]["noisy"] = "yes"
    if dice.random() < 0.08:  # The stand-in kubelet ends a pod at once, which leaves no holds.
        body["metadata"]["finalizers"] = [FINALIZER]
        body["spec"]["terminationGracePeriodSeconds"] = 1


def _gate(body):
    body["spec"]["schedulingGates"] = [{"name": "soak.test/later"}]


def _require(pods, kind, labels, key):
    term = {"labelSelector": {"matchLabels": labels}, "topologyKey": key}
    for each in pods:
        each["spec"]["affinity"] = {
            kind: {"requiredDuringSchedulingIgnoredDuringExecution": [term]}
        }


def _follow_the_first(pods, own, key):
    """The first often waits for its victims, and the others are so small that they fit at once."""
    pods[0]["spec"] |= {"containers": [container(gpu=1)], "priorityClassName": "high"}
    _require(pods[1:], "podAffinity", own | {"index": "0"}, key)
    for each in pods[1:]:
        each["spec"] |= {"containers": [container(memory=500)], "initContainers": []}


def _keep_together(pods, own, key):
    _require(pods, "podAffinity", own, key)


def _keep_apart(pods, own, key):
    _require(pods, "podAntiAffinity", own, key)


def _avoid_noise(pods, own, key):
    _require(pods, "podAntiAffinity", {"noisy": "yes"}, HOSTNAME)


def _spread(pods, own, key):
    constraint = {"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule"}
    for each in pods:
        each["spec"]["topologySpreadConstraints"] = [
            constraint | {"labelSelector": {"matchLabels": own}}
        ]


_RULES = {
    None: 80,
    _follow_the_first: 7,
    _keep_together: 3,
    _keep_apart: 3,
    _avoid_noise: 2,
    _spread: 5,
}


def _containers(dice):
    def small(name="main", **more):
        memory = dice.choice([1000, 2048, 3500, 6000, 12_000])
        return container(name, memory=memory, cores=dice.choice([None, 10, 25]), **more)

    weights, *shapes = zip(
        (22, [small()], []),
        (2, [small(cpu=_MANY_CPUS)], []),
        (6, [container(memory_percent=dice.choice([10, 25, 50]))], []),
        (4, [container(cores=dice.choice([20, 50]))], []),
        (2, [container(gpu=dice.choice([1, 1, 2]))], []),
        (2, [small(gpu=dice.choice([2, 3]))], []),
        (2, [small(), small("second"), container("plain", cpu=1)], []),
        (2, [small()], [small("setup")]),
        (1, [small()], [small("sidecar", sidecar=True), small("setup")]),
        strict=True,
    )
    return dice.choices(list(zip(*shapes, strict=True)), weights)[0]
