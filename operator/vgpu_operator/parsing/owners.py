"""The kinds of owner that we read, and the way from a pod up to its top owner."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vgpu_api.k8s.objects import Body, Metadata, Owner
from vgpu_operator.parsing import workloads
from vgpu_operator.parsing.workloads import Workload

Chain = Sequence[Workload]
"""A pod's owners, from the nearest to the top."""

_LONGEST_LINEAGE = 300
_NAME = re.compile(r"[a-z0-9][a-z0-9.-]*")


class Kind(NamedTuple):
    """One kind of owner. The chart lets the operator get each."""

    api_group: str
    kind: str
    plural: str
    model: type[Workload] = Workload
    priority_class: str = ""  # KAI's default for its pods, where that is not "train".
    is_wrapper: bool = False  # KAI prefers the labels of what it owns to its own.


KINDS = (
    Kind("", "Pod", "pods"),
    Kind("apps", "ReplicaSet", "replicasets"),
    Kind("apps", "Deployment", "deployments", priority_class="inference"),
    Kind("apps", "StatefulSet", "statefulsets", workloads.StatefulSet),
    Kind("batch", "Job", "jobs", workloads.Job),
    Kind("jobset.x-k8s.io", "JobSet", "jobsets", workloads.JobSet),
    Kind(
        "leaderworkerset.x-k8s.io", "LeaderWorkerSet", "leaderworkersets", workloads.LeaderWorkerSet
    ),
    Kind("kubeflow.org", "MPIJob", "mpijobs", workloads.KubeflowJob),
    Kind("kubeflow.org", "PyTorchJob", "pytorchjobs", workloads.KubeflowJob),
    Kind("kubeflow.org", "TFJob", "tfjobs", workloads.KubeflowJob),
    Kind("kubeflow.org", "XGBoostJob", "xgboostjobs", workloads.KubeflowJob),
    Kind("kubeflow.org", "JAXJob", "jaxjobs", workloads.KubeflowJob),
    Kind("kubeflow.org", "Notebook", "notebooks", priority_class="build"),
    Kind("kubeflow.org", "ScheduledWorkflow", "scheduledworkflows"),
    Kind("trainer.kubeflow.org", "TrainJob", "trainjobs", is_wrapper=True),
    Kind("ray.io", "RayCluster", "rayclusters", workloads.RayCluster),
    Kind("ray.io", "RayJob", "rayjobs"),
    Kind("ray.io", "RayService", "rayservices"),
    Kind("serving.knative.dev", "Revision", "revisions", workloads.KnativeRevision, "inference"),
    Kind("argoproj.io", "Workflow", "workflows", is_wrapper=True),
    Kind("sparkoperator.k8s.io", "SparkApplication", "sparkapplications"),
    Kind("machinelearning.seldon.io", "SeldonDeployment", "seldondeployments"),
    Kind("tekton.dev", "TaskRun", "taskruns"),
    Kind("tekton.dev", "PipelineRun", "pipelineruns"),
    Kind("kubevirt.io", "VirtualMachineInstance", "virtualmachineinstances"),
    Kind("workspace.devfile.io", "DevWorkspace", "devworkspaces"),
)
_BY_NAME = {(each.api_group, each.kind): each for each in KINDS}

# KAI makes gangs of these by rules that we do not have.
_UNSUPPORTED_GROUPS = ("grove.io", "amlarc.azureml.com", "run.ai", "egx.nvidia.io")

# These name themselves in their pods' labels, which saves reading all the owners in between.
_BY_LABEL = {
    f"{workloads.LWS}/name": ("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet"),
    f"{workloads.JOBSET}/jobset-name": ("jobset.x-k8s.io/v1alpha2", "JobSet"),
}


def kind_of(source: Owner | Workload) -> Kind | None:
    return _BY_NAME.get((source.api_version.rpartition("/")[0], source.kind))


def of_pod(pod: Metadata) -> Owner | None:
    for label, (api_version, kind) in _BY_LABEL.items():
        if _NAME.fullmatch(name := pod.labels.get(label, "")):
            return Owner("", api_version=api_version, kind=kind, name=name)
    return above(pod)


def above(owned: Metadata) -> Owner | None:
    """Returns its controller, or else its first owner, if that is of a kind that we read."""
    owner = min(owned.owner_references, key=lambda each: not each.controller, default=None)
    if owner and kind_of(owner) and _NAME.fullmatch(owner.name):
        return owner if _NAME.fullmatch(owner.api_version.rpartition("/")[2]) else None
    return None


def lineage_of(pod: Metadata) -> str:
    """What a pod shares with the one that its controller makes in its place. Empty without one."""
    for owner in pod.owner_references:
        if owner.controller:
            place = (
                pod.name
                if owner.kind == "StatefulSet"
                else pod.annotations.get(workloads.JOB_INDEX)
            )
            return (f"{owner.uid}/{place}" if place else owner.uid)[:_LONGEST_LINEAGE]
    return ""


def unsupported_above(owned: Metadata) -> Owner | None:
    references = owned.owner_references
    return next((o for o in references if o.api_version.startswith(_UNSUPPORTED_GROUPS)), None)


def path_of(owner: Owner, namespace: str) -> str:
    kind = kind_of(owner)
    assert kind
    root = "/apis" if kind.api_group else "/api"
    return f"{root}/{owner.api_version}/namespaces/{namespace}/{kind.plural}/{owner.name}"


def parse(body: Body) -> Workload:
    """Raises msgspec.ValidationError where a field has another type than we know."""
    fields = _without_nulls(body)
    kind = kind_of(msgspec.convert(fields, Workload))
    return msgspec.convert(fields, kind.model if kind else Workload)


def _without_nulls(value: object) -> object:
    """To Kubernetes, a field that is null is not set."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
