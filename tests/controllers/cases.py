"""Each controller's ordinary workload, in NVIDIA's words. Each has four pods with one GPU."""

import copy
from typing import NamedTuple

from vgpu_operator.parsing.conventions import KAI, KUEUE, VOLCANO
from vgpu_operator.parsing.workloads import LWS

GPUS = 4
TEAM = "team"
EXCLUSIVE_JOBS = "alpha.jobset.sigs.k8s.io/exclusive-topology"
PLUGINS = "scheduler-plugins-scheduler"
UNDER_KUEUE = {KUEUE.queue[0]: TEAM}


class Case(NamedTuple):
    """A workload, and what becomes of it where it is one GPU short."""

    manifest: dict
    is_gang: bool
    bound: int  # How many of its GPU pods are then bound.
    gang_scheduler: str = ""  # For which its controller is set up.

    @property
    def names_its_queue(self):
        return TEAM in self.manifest["metadata"].get("labels", {}).values()


def loose(manifest, gang_scheduler=""):
    return Case(manifest, False, GPUS - 1, gang_scheduler)


def gang(manifest, gang_scheduler="", *, first_waves=0):
    return Case(manifest, True, first_waves, gang_scheduler)


def template(limits=None, *, size=0, **spec):
    """With a size, its pods are a gang in our words."""
    limits = {"nvidia.com/gpu": "1"} if limits is None else limits
    main = {"name": "main", "image": "app", "resources": {"limits": limits}}
    metadata = {"labels": {}, "annotations": {}}
    if size:
        metadata = {"labels": {"vgpu.io/gang": "g"}, "annotations": {"vgpu.io/gang-min": str(size)}}
    return {"metadata": metadata, "spec": {"containers": [main], **spec}}


def workload(api_version, kind, spec, *, labels=None, annotations=None):
    metadata = {"name": "w", "labels": labels or {}, "annotations": annotations or {}}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def job_spec(pods=GPUS, limits=None, *, size=0):
    """One failure is its end, so an eviction that counted would show."""
    return {
        "completionMode": "Indexed",
        "parallelism": pods,
        "completions": pods,
        "backoffLimit": 0,
        "template": template(limits, size=size, restartPolicy="Never"),
    }


def job(pods=GPUS, limits=None, *, size=0, **metadata):
    return workload("batch/v1", "Job", job_spec(pods, limits, size=size), **metadata)


def cron_job(*, size=0):
    spec = {"schedule": "0 0 1 1 *", "jobTemplate": {"spec": job_spec(size=size)}}
    return workload("batch/v1", "CronJob", spec)


def replicated(kind, pods=GPUS, limits=None, *, size=0, **metadata):
    made = template(limits, size=size)
    made["metadata"]["labels"]["app"] = kind
    spec = {"replicas": pods, "selector": {"matchLabels": {"app": kind}}, "template": made}
    if kind == "StatefulSet":
        spec["podManagementPolicy"] = "OrderedReady"  # The default.
    return workload("apps/v1", kind, spec, **metadata)


def leader_worker_set(*, groups=1, policy="LeaderCreated", **metadata):
    group = {"size": GPUS // groups, "workerTemplate": template()}
    spec = {"replicas": groups, "startupPolicy": policy, "leaderWorkerTemplate": group}
    return workload("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", spec, **metadata)


def job_set(*, size=0, in_order=False, **metadata):
    jobs = [{"name": name, "template": {"spec": job_spec(2, size=size)}} for name in "ab"]
    if in_order:
        jobs[1]["dependsOn"] = [{"name": "a", "status": "Ready"}]
    return workload("jobset.x-k8s.io/v1alpha2", "JobSet", {"replicatedJobs": jobs}, **metadata)


def mpi_job(*, size=0, policy="AtStartup", **metadata):
    roles = {
        "Launcher": {"replicas": 1, "template": template({}, size=size)},
        "Worker": {"replicas": GPUS, "template": template(size=size)},
    }
    spec = {"launcherCreationPolicy": policy, "mpiReplicaSpecs": roles}
    return workload("kubeflow.org/v2beta1", "MPIJob", spec, **metadata)


def ray_cluster(**metadata):
    group = {"replicas": GPUS, "minReplicas": GPUS, "maxReplicas": GPUS, "rayStartParams": {}}
    spec = {
        "headGroupSpec": {"template": template({"cpu": "1"}), "rayStartParams": {}},
        "workerGroupSpecs": [{"groupName": "gpu", "template": template(), **group}],
    }
    return workload("ray.io/v1", "RayCluster", spec, **metadata)


def named(manifest, name):
    manifest = copy.deepcopy(manifest)
    manifest["metadata"]["name"] = name
    return manifest


def _by_name(cases):
    return {name: it._replace(manifest=named(it.manifest, name)) for name, it in cases.items()}


BUILT_IN = _by_name(
    {
        "job": loose(job()),
        "job-gang": gang(job(size=4)),
        "cronjob-gang": gang(cron_job(size=4)),
        "deployment": loose(replicated("Deployment")),
        "deployment-gang": gang(replicated("Deployment", size=4)),
    }
)
OTHERS = _by_name(
    {
        "kueue-job": loose(job(labels=UNDER_KUEUE)),
        "kueue-job-gang": gang(job(size=4, labels=UNDER_KUEUE)),
        "kueue-deployment": loose(replicated("Deployment", labels=UNDER_KUEUE)),
        "kueue-statefulset": gang(replicated("StatefulSet", labels=UNDER_KUEUE), first_waves=3),
        "kueue-lws": gang(leader_worker_set(labels=UNDER_KUEUE)),
        "kueue-jobset-gang": gang(job_set(size=4, labels=UNDER_KUEUE)),
        "kueue-mpi-gang": gang(mpi_job(size=5, labels=UNDER_KUEUE)),
        "kueue-ray": loose(ray_cluster(labels=UNDER_KUEUE)),
        "lws-singles": loose(leader_worker_set(groups=4)),
        "lws": gang(leader_worker_set()),
        "lws-leader-ready": gang(leader_worker_set(policy="LeaderReady"), first_waves=1),
        "lws-exclusive": gang(
            leader_worker_set(annotations={f"{LWS}/exclusive-topology": "rack"}), first_waves=1
        ),
        "lws-volcano": gang(leader_worker_set(), "volcano"),
        "jobset": loose(job_set()),
        "jobset-gang": gang(job_set(size=4)),
        "jobset-kai": gang(job_set(labels={KAI.queue[0]: TEAM}), "kai-scheduler"),
        "jobset-depends-on": gang(job_set(size=4, in_order=True), first_waves=2),
        "jobset-exclusive": gang(
            job_set(size=4, annotations={EXCLUSIVE_JOBS: "rack"}), first_waves=2
        ),
        "mpi": loose(mpi_job()),
        "mpi-gang": gang(mpi_job(size=5)),
        "mpi-volcano": gang(mpi_job(), "volcano"),
        "mpi-volcano-workers-first": gang(mpi_job(policy="WaitForWorkersReady"), "volcano"),
        "mpi-plugins": gang(mpi_job(), PLUGINS),
        "ray": loose(ray_cluster()),
        "ray-volcano": gang(ray_cluster(), "volcano"),
        "ray-volcano-queue": gang(ray_cluster(labels={VOLCANO.queue[1]: TEAM}), "volcano"),
        "ray-kai": gang(ray_cluster(labels={KAI.queue[0]: TEAM}), "kai-scheduler"),
        "ray-plugins": gang(
            ray_cluster(labels={"ray.io/gang-scheduling-enabled": "true"}), PLUGINS
        ),
    }
)
for _job in OTHERS["jobset-kai"].manifest["spec"]["replicatedJobs"]:  # JobSet has no such setting.
    _job["template"]["spec"]["template"]["spec"]["schedulerName"] = "kai-scheduler"
