"""The pods and the PodGroups that each controller makes of a workload.

They hold only what bears on scheduling. `test_real.py` compares them with the real ones.
"""

import copy
from typing import NamedTuple

from tests.controllers.cases import EXCLUSIVE_JOBS, GPUS, PLUGINS
from vgpu_operator.parsing.conventions import KAI, KUEUE, VOLCANO, GroupKind
from vgpu_operator.parsing.workloads import JOBSET, LWS

ANY = "any"  # For a hash, or another value that only has to be shared.
_PLUGINS_GROUP = GroupKind("scheduling.x-k8s.io")


class Made(NamedTuple):
    """A wave of pods comes once all the earlier ones are bound."""

    waves: list[list[dict]]
    between: tuple[dict, ...] = ()  # The owners between the workload and its pods.
    group: tuple[GroupKind, dict] | None = None  # The kind and the spec of its PodGroup.


def of(case):
    workload = with_uid(case.manifest)
    made = _BY_KIND[workload["kind"]](workload, case.gang_scheduler)
    if queue := workload["metadata"]["labels"].get(KUEUE.queue[0]):
        for pod in (pod for wave in made.waves for pod in wave):
            _admit_by_kueue(pod, workload["kind"], queue)
    return made


def with_uid(manifest):
    manifest = copy.deepcopy(manifest)
    manifest["metadata"]["uid"] = f"{manifest['kind']}-{manifest['metadata']['name']}"
    return manifest


def _admit_by_kueue(pod, kind, queue):
    labels, annotations = pod["metadata"]["labels"], pod["metadata"]["annotations"]
    labels[KUEUE.queue[1]] = queue
    if kind in ("Deployment", "StatefulSet", "LeaderWorkerSet"):
        labels[KUEUE.queue[0]] = queue
    if kind in ("StatefulSet", "LeaderWorkerSet"):
        annotations |= {KUEUE.gang[0]: ANY, KUEUE.size[0]: str(GPUS)}
    if kind == "StatefulSet":
        annotations["kueue.x-k8s.io/pod-group-fast-admission"] = "true"


def _owned(manifest, name, owner):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    manifest = copy.deepcopy(manifest)
    own = {"name": name, "namespace": "default", "ownerReferences": [reference]}
    return manifest | {"metadata": manifest.get("metadata", {}) | own}


def _child(api_version, kind, name, owner, spec=None):
    return with_uid(_owned({"apiVersion": api_version, "kind": kind, "spec": spec}, name, owner))


def _pod(template, name, owner, labels=None, annotations=None):
    pod = _owned(template, name, owner)
    pod["metadata"]["labels"] |= labels or {}
    pod["metadata"]["annotations"] |= annotations or {}
    return pod


def _pods_of(job, labels=None, annotations=None):
    name, spec = job["metadata"]["name"], job["spec"]
    index = "batch.kubernetes.io/job-completion-index"
    return [
        _pod(spec["template"], f"{name}-{n}", job, {index: str(n), **(labels or {})}, annotations)
        for n in range(spec["parallelism"])
    ]


def _join_group(pods, workload, scheduler, size, **needs):
    """As the MPI operator and KubeRay do where they are set up for a gang scheduler."""
    for pod in pods if scheduler else ():
        pod["spec"]["schedulerName"] = scheduler
        if scheduler == "volcano":
            pod["metadata"]["annotations"][VOLCANO.gang[0]] = ANY
        elif scheduler == PLUGINS:
            pod["metadata"]["labels"]["scheduling.x-k8s.io/pod-group"] = ANY
    spec = {"minMember": size, "minResources": {"nvidia.com/gpu": str(GPUS), **needs}}
    if scheduler == "volcano":
        queue = workload["metadata"]["labels"].get(VOLCANO.queue[1], "default")
        return VOLCANO.group, spec | {"queue": queue}
    return (_PLUGINS_GROUP, spec) if scheduler == PLUGINS else None


def _job(job, scheduler):
    return Made([_pods_of(job)])


def _deployment(deployment, scheduler):
    replicas = _child("apps/v1", "ReplicaSet", "replicas", deployment)
    template = deployment["spec"]["template"]
    return Made([[_pod(template, f"p{n}", replicas) for n in range(GPUS)]], (replicas,))


def _stateful_set(workload, scheduler):
    template, index = workload["spec"]["template"], "apps.kubernetes.io/pod-index"
    return Made([[_pod(template, f"p{n}", workload, {index: str(n)})] for n in range(GPUS)])


def _leader_worker_set(workload, scheduler):
    spec, annotations = workload["spec"], workload["metadata"]["annotations"]
    size, template = (spec["leaderWorkerTemplate"][key] for key in ("size", "workerTemplate"))
    annotations = annotations | {f"{LWS}/size": str(size)}
    if scheduler:
        annotations[VOLCANO.gang[0]] = ANY
    stateful_set = _child("apps/v1", "StatefulSet", "set", workload)

    def pod(group, index):
        labels = {
            f"{LWS}/name": workload["metadata"]["name"],
            f"{LWS}/group-key": f"{ANY}{group}",
            f"{LWS}/worker-index": str(index),
        }
        return _pod(template, f"p{group}-{index}", stateful_set, labels, annotations)

    leaders = [pod(group, 0) for group in range(spec["replicas"])]
    workers = [pod(group, n) for group in range(spec["replicas"]) for n in range(1, size)]
    is_late = spec["startupPolicy"] == "LeaderReady" or f"{LWS}/exclusive-topology" in annotations
    # Its minResources adds up the templates' requests, and these have only limits.
    group = (VOLCANO.group, {"minMember": size, "queue": "default"}) if scheduler else None
    return Made([leaders, workers] if is_late else [leaders + workers], (stateful_set,), group)


def _job_set(workload, scheduler):
    name, annotations = workload["metadata"]["name"], workload["metadata"]["annotations"]
    jobs, by_job = [], []
    for each in workload["spec"]["replicatedJobs"]:
        jobs.append(_child("batch/v1", "Job", each["name"], workload, each["template"]["spec"]))
        labels = {f"{JOBSET}/jobset-name": name, f"{JOBSET}/replicatedjob-name": each["name"]}
        by_job.append(_pods_of(jobs[-1], labels | {f"{JOBSET}/job-index": "0"}, annotations))
    if EXCLUSIVE_JOBS in annotations:
        return Made([list(same_index) for same_index in zip(*by_job, strict=True)], tuple(jobs))
    is_in_order = "dependsOn" in workload["spec"]["replicatedJobs"][-1]
    return Made(by_job if is_in_order else [[pod for pods in by_job for pod in pods]], tuple(jobs))


def _mpi_job(workload, scheduler):
    roles, role = workload["spec"]["mpiReplicaSpecs"], "training.kubeflow.org/job-role"
    job = _child("batch/v1", "Job", "launcher", workload, {})
    launcher = _pod(roles["Launcher"]["template"], "launcher", job, {role: "launcher"})
    template = roles["Worker"]["template"]
    workers = [_pod(template, f"w{n}", workload, {role: "worker"}) for n in range(GPUS)]
    group = _join_group([launcher, *workers], workload, scheduler, GPUS + 1)
    is_late = workload["spec"]["launcherCreationPolicy"] == "WaitForWorkersReady"
    return Made([workers, [launcher]] if is_late else [[*workers, launcher]], (job,), group)


def _ray_cluster(workload, scheduler):
    spec, given = workload["spec"], workload["metadata"]["labels"]
    queues = {key: given[key] for key in (KAI.queue[0], VOLCANO.queue[1]) if key in given}

    def pod(name, group, template):
        role = {VOLCANO.role[0]: group} if scheduler == "volcano" else {}
        return _pod(template, name, workload, {"ray.io/group": group, **queues}, role)

    pods = [pod("head", "headgroup", spec["headGroupSpec"]["template"])]
    pods += (pod(f"w{n}", "gpu", spec["workerGroupSpecs"][0]["template"]) for n in range(GPUS))
    return Made([pods], group=_join_group(pods, workload, scheduler, GPUS + 1, cpu="1"))


_BY_KIND = {
    "Job": _job,
    "Deployment": _deployment,
    "StatefulSet": _stateful_set,
    "LeaderWorkerSet": _leader_worker_set,
    "JobSet": _job_set,
    "MPIJob": _mpi_job,
    "RayCluster": _ray_cluster,
}
