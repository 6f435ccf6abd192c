"""What controllers make between a manifest and its pods: owners, keys and PodGroups.

Only what bears on a pod's gang, queue or priority is here.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from vgpu_api.k8s.objects import Body
from vgpu_cli.check.drafts import Draft
from vgpu_cli.check.files import Manifest
from vgpu_operator.parsing.conventions import KUEUE, VOLCANO
from vgpu_operator.parsing.workloads import JOBSET, KUBEFLOW_ROLE, LWS, RAY_GROUP

_RAYS_LABELS = ("ray.io/scheduler-name", "ray.io/gang-scheduling-enabled", *VOLCANO.queue)
_VOLCANO_JOBS_FIELDS = ("queue", "priorityClassName", "networkTopology")


class Made(NamedTuple):
    """What stands behind one template's pods."""

    owners: list[Body]  # From the nearest to the top.
    keys: dict[str, str] = {}
    spec: Body = {}  # The fields that a pod gets where its template has none.
    volcano_group: Body | None = None  # The `spec` of the PodGroup, which has the owner's name.


def behind(draft: Draft) -> Made:
    source = draft.source
    made = _BY_KIND.get((source.group, source.kind), _only_itself)(source.body, draft.role)
    if source.group == "kubeflow.org":
        made = made._replace(keys={KUBEFLOW_ROLE: draft.role.lower()})
    elif source.group == "ray.io":
        made = made._replace(keys={RAY_GROUP: draft.role or "headgroup"})
    # Kueue passes a workload's queue on to its pods.
    queue = _at(source.body, "metadata", "labels", KUEUE.queue[0])
    return made._replace(keys=made.keys | {KUEUE.queue[1]: str(queue)}) if queue else made


def may_make_a_group(source: Manifest) -> bool:
    """Kubeflow's controllers and KubeRay do so only if they were started with gang scheduling."""
    if source.group == "ray.io":
        return any(_at(source.body, "metadata", "labels", key) for key in _RAYS_LABELS)
    return bool(_at(source.body, "spec", "runPolicy", "schedulingPolicy"))


def _only_itself(body: Body, role: str) -> Made:
    return Made([body])


def _cron_job(body: Body, role: str) -> Made:
    return Made([_owned(body, "batch/v1", "Job", _at(body, "spec", "jobTemplate"))])


def _knative_service(body: Body, role: str) -> Made:
    return Made([_owned(body, body["apiVersion"], "Revision", _at(body, "spec", "template"))])


def _ray_job_or_service(body: Body, role: str) -> Made:
    cluster = _at(body, "spec", "rayClusterSpec") or _at(body, "spec", "rayClusterConfig")
    return Made([_owned(body, body["apiVersion"], "RayCluster", {"spec": cluster or {}}), body])


def _job_set(body: Body, role: str) -> Made:
    return Made([body], {f"{JOBSET}/replicatedjob-name": role})


def _leader_worker_set(body: Body, role: str) -> Made:
    """Each replica is a gang. This is the first."""
    size = _at(body, "spec", "leaderWorkerTemplate", "size") or 1
    name = f"{_at(body, 'metadata', 'name')}-0"
    return Made([body], {f"{LWS}/group-key": name, f"{LWS}/size": str(size)})


def _volcano_job(body: Body, role: str) -> Made:
    tasks = tasks if isinstance(tasks := _at(body, "spec", "tasks"), list) else []
    least = (_at(task, "minAvailable", default=_at(task, "replicas")) for task in tasks)
    size = _at(body, "spec", "minAvailable") or sum(n for n in least if isinstance(n, int))
    given = {key: _at(body, "spec", key) for key in _VOLCANO_JOBS_FIELDS}
    given["subGroupPolicy"] = list(filter(None, (_at(task, "partitionPolicy") for task in tasks)))
    return Made(
        [body],
        {VOLCANO.gang[0]: str(_at(body, "metadata", "name"))},
        {"schedulerName": _at(body, "spec", "schedulerName") or "volcano"},
        {"minMember": size, **given},
    )


def _owned(owner: Body, api_version: str, kind: str, template: object) -> Body:
    """Returns the object that the owner makes from its template, under the owner's name."""
    name = {"name": _at(owner, "metadata", "name")}
    metadata = {key: _at(template, "metadata", key) for key in ("labels", "annotations")} | name
    spec = _at(template, "spec")
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _at(value: object, *keys: str, default: object = None) -> Any:
    for key in keys:
        if not isinstance(value, dict) or key not in value:
            return default
        value = value[key]
    return value


_BY_KIND: dict[tuple[str, str], Callable[[Body, str], Made]] = {
    ("batch", "CronJob"): _cron_job,
    ("batch.volcano.sh", "Job"): _volcano_job,
    ("jobset.x-k8s.io", "JobSet"): _job_set,
    ("leaderworkerset.x-k8s.io", "LeaderWorkerSet"): _leader_worker_set,
    ("ray.io", "RayJob"): _ray_job_or_service,
    ("ray.io", "RayService"): _ray_job_or_service,
    ("serving.knative.dev", "Service"): _knative_service,
}
