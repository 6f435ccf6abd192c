"""The objects that own pods, with the fields that bear on gangs.

A controller that makes some pods only after others are bound makes them in waves. A gang must not
wait for a later wave, so each pod has a wave size: the most pods that its gang can have until it is
bound. Zero means that nothing is held back for it.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, NamedTuple

import msgspec

from vgpu_api.errors import InvalidError, UnsupportedError
from vgpu_api.k8s.objects import Metadata, Model
from vgpu_operator.core.model.gangs import MAX_GANG, Minimum

Keys = Mapping[str, str]
"""The labels and the annotations of an object."""

KAI_MIN_MEMBER = "kai.scheduler/batch-min-member"
LWS = "leaderworkerset.sigs.k8s.io"
JOBSET = "jobset.sigs.k8s.io"
KUBEFLOW_ROLE, MPI_ROLE = "training.kubeflow.org/replica-type", "training.kubeflow.org/job-role"
JOB_INDEX = "batch.kubernetes.io/job-completion-index"
RAY_GROUP = "ray.io/group"

_Count = Annotated[int, msgspec.Meta(ge=0)]
_MOST_REPLICATED_JOBS = 256  # Each pod's wave is worked out from all of them.
_EXCLUSIVE_JOBS = "alpha.jobset.sigs.k8s.io/exclusive-topology"
_JOBS_BY_NODE_SELECTOR = "alpha.jobset.sigs.k8s.io/node-selector"


class Inferred(NamedTuple):
    """The gang that KAI sees in a workload."""

    minimum: Minimum
    role: str = ""  # The pod's.
    part: str = ""  # Tells apart the gangs of one workload.


class _Metadata(Metadata, frozen=True):
    """It leaves out the version, so that a change of status alone is no change."""

    resource_version: str = msgspec.field(default="", name="notRead")


class _Annotated(Model, frozen=True):
    """An object, or a template for one."""

    metadata: _Metadata = msgspec.field(default_factory=_Metadata)

    @property
    def keys(self) -> Keys:
        return self.metadata.annotations | self.metadata.labels


class Workload(_Annotated, frozen=True):
    """An owner of pods. This one makes them all at once, and KAI places them one by one."""

    api_version: str = ""
    kind: str = ""

    def wave_size(self, pod: Keys, is_in_gang: Callable[[Keys], bool]) -> int:
        """`is_in_gang` says whether a template's pods are in the same gang as this pod."""
        return 0

    def inferred_gang(self, pod: Keys) -> Inferred | None:
        return None

    def pod_set_size(self, role: str) -> int:
        """How many pods it starts from the template of this role. Zero where it does not say."""
        return 0

    def without_status(self) -> "Workload":
        return self


class _Uncounted(Model, frozen=True):
    """The finished pods that a Job has not yet added to its totals."""

    succeeded: tuple[str, ...] = ()


class _JobStatus(Model, frozen=True):
    """A Job's `status`."""

    succeeded: int = 0
    uncounted_terminated_pods: _Uncounted = _Uncounted()


class _JobSize(Model, frozen=True):
    """The fields of a Job's `spec` that say how many pods it runs at once."""

    parallelism: _Count = 1
    completions: _Count | None = None

    @property
    def pods(self) -> int:
        return min(self.parallelism, self.completions or self.parallelism)


class Job(Workload, frozen=True):
    """A Job of Kubernetes' own."""

    spec: _JobSize = _JobSize()
    status: _JobStatus = _JobStatus()

    @property
    def succeeded(self) -> int:
        return self.status.succeeded + len(self.status.uncounted_terminated_pods.succeeded)

    @property
    def cron_run(self) -> str:
        """CronJobs name a run after its time, so two that fire together can share a gang."""
        for owner in self.metadata.owner_references:
            if owner.kind == "CronJob":
                return self.metadata.name.removeprefix(f"{owner.name}-")
        return ""

    def inferred_gang(self, pod: Keys) -> Inferred | None:
        return Inferred(Minimum(_count(self.keys, KAI_MIN_MEMBER)))

    def pod_set_size(self, role: str) -> int:
        return self.spec.pods

    def without_status(self) -> Workload:
        return msgspec.structs.replace(self, status=_JobStatus())


class _Ordinals(Model, frozen=True):
    """Where a StatefulSet's numbering starts."""

    start: int = 0


class _StatefulSetSpec(Model, frozen=True):
    """A StatefulSet's `spec`."""

    pod_management_policy: str = ""
    ordinals: _Ordinals = _Ordinals()


class StatefulSet(Workload, frozen=True):
    """By default it makes each pod once the one before is ready."""

    spec: _StatefulSetSpec = _StatefulSetSpec()

    def wave_size(self, pod: Keys, is_in_gang: Callable[[Keys], bool]) -> int:
        if self.spec.pod_management_policy != "OrderedReady":
            return 0
        return max(1, _count(pod, "apps.kubernetes.io/pod-index") - self.spec.ordinals.start + 1)


class _LeaderWorkerSetSpec(Model, frozen=True):
    """A LeaderWorkerSet's `spec`."""

    startup_policy: str = ""


class LeaderWorkerSet(Workload, frozen=True):
    """It can make a group's workers only once their leader has a node, or is ready."""

    spec: _LeaderWorkerSetSpec = _LeaderWorkerSetSpec()

    def wave_size(self, pod: Keys, is_in_gang: Callable[[Keys], bool]) -> int:
        is_exclusive = any(f"{LWS}/exclusive-topology" in keys for keys in (pod, self.keys))
        is_leader = pod.get(f"{LWS}/worker-index", "0") == "0"
        return int(is_leader and (is_exclusive or self.spec.startup_policy == "LeaderReady"))


class _JobSpec(_JobSize, frozen=True):
    """The `spec` in a template for Jobs."""

    template: _Annotated = msgspec.field(default_factory=_Annotated)


class _JobTemplate(_Annotated, frozen=True):
    """A template for Jobs."""

    spec: _JobSpec = msgspec.field(default_factory=_JobSpec)


class _Dependency(Model, frozen=True):
    """A replicated job that must be ready or complete first."""

    name: str


class _ReplicatedJob(Model, frozen=True):
    """Some equal Jobs of a JobSet."""

    name: str
    replicas: _Count = 1
    template: _JobTemplate = msgspec.field(default_factory=_JobTemplate)
    depends_on: tuple[_Dependency, ...] = ()

    @property
    def min_of_each(self) -> int:
        return _count(self.template.keys, KAI_MIN_MEMBER) or self.template.spec.pods


class _StartupPolicy(Model, frozen=True):
    """Whether a JobSet starts its replicated jobs one after another."""

    startup_policy_order: str = ""


class _JobSetSpec(Model, frozen=True):
    """A JobSet's `spec`."""

    replicated_jobs: Annotated[
        tuple[_ReplicatedJob, ...], msgspec.Meta(max_length=_MOST_REPLICATED_JOBS)
    ] = ()
    startup_policy: _StartupPolicy = _StartupPolicy()

    @property
    def is_in_order(self) -> bool:
        return self.startup_policy.startup_policy_order == "InOrder"

    def prerequisites(self) -> dict[str, set[str]]:
        """By replicated job, all that it comes after. It can depend only on earlier ones."""
        found: dict[str, set[str]] = {}
        for job in self.replicated_jobs:
            direct = {each.name for each in job.depends_on}
            further = (found.get(name, ()) for name in direct)
            found[job.name] = set(found) if self.is_in_order else direct.union(*further)
        return found


class JobSet(Workload, frozen=True):
    """Its Jobs can wait for other Jobs, and an exclusive Job's pods for the bind of its first."""

    spec: _JobSetSpec = _JobSetSpec()

    def wave_size(self, pod: Keys, is_in_gang: Callable[[Keys], bool]) -> int:
        own, after = pod.get(f"{JOBSET}/replicatedjob-name", ""), self.spec.prerequisites()
        is_first = pod.get(JOB_INDEX) == "0"
        is_follower = _is_exclusive(pod) and not is_first
        if own not in after:  # The JobSet could not be read.
            leaders = _count(pod, f"{JOBSET}/replicatedjob-replicas") or 1
            return leaders if _is_exclusive(pod) and is_first else 0
        made = held_back = 0
        for job in self.spec.replicated_jobs:
            # A follower exists only after the leaders' wave, and so does an earlier Job's.
            has_only_leaders = not (is_follower or job.name in after[own]) and any(
                _is_exclusive(each.keys) for each in (self, job.template)
            )
            pods = job.replicas * job.template.spec.pods
            now = job.replicas if has_only_leaders else pods
            now = now if after[job.name] <= after[own] else 0
            held_back += pods - now
            if job.name == own or is_in_gang(job.template.spec.template.keys):
                made += now
        return made if held_back else 0

    def inferred_gang(self, pod: Keys) -> Inferred | None:
        jobs, own = self.spec.replicated_jobs, pod.get(f"{JOBSET}/replicatedjob-name", "")
        together = _count(self.keys, KAI_MIN_MEMBER) or (1 if self.spec.is_in_order else len(jobs))
        if 1 < together < len(jobs):
            raise UnsupportedError(
                f"annotation {KAI_MIN_MEMBER} of its JobSet asks for any {together} replicated "
                "jobs, which vgpu does not support; write 1, or remove it"
            )
        if part := own if together < len(jobs) else "":
            jobs = tuple(job for job in jobs if job.name == own)
        size = sum(job.replicas * job.min_of_each for job in jobs)
        if (
            all(job.min_of_each == job.template.spec.pods for job in jobs)
            or not 0 < size <= MAX_GANG
        ):
            return Inferred(Minimum(size), part=part)
        jobs = tuple(job for job in jobs if job.min_of_each)  # Only these are bounded by the size.
        roles = ((f"{job.name}-{n}", job.min_of_each) for job in jobs for n in range(job.replicas))
        role = f"{own}-{pod.get(f'{JOBSET}/job-index')}"
        return Inferred(Minimum(size, tuple(roles)), role, part)

    def pod_set_size(self, role: str) -> int:
        jobs = (job for job in self.spec.replicated_jobs if job.name == role)
        return sum(job.replicas * job.template.spec.pods for job in jobs)


def _is_exclusive(keys: Keys) -> bool:
    return _EXCLUSIVE_JOBS in keys and _JOBS_BY_NODE_SELECTOR not in keys


class _Replicas(Model, frozen=True):
    """The pods of one role in a Kubeflow job."""

    replicas: int = 1


class _Least(Model, frozen=True):
    """A Kubeflow job's `schedulingPolicy` or `elasticPolicy`."""

    min_available: int = 0
    min_replicas: int = 0


class _RunPolicy(Model, frozen=True):
    """A Kubeflow job's `runPolicy`."""

    scheduling_policy: _Least = _Least()


class _KubeflowSpec(Model, frozen=True):
    """The `spec` of any Kubeflow job. Each kind has one of the maps of roles."""

    mpi_replica_specs: dict[str, _Replicas] = {}
    pytorch_replica_specs: dict[str, _Replicas] = {}
    tf_replica_specs: dict[str, _Replicas] = {}
    xgb_replica_specs: dict[str, _Replicas] = {}
    jax_replica_specs: dict[str, _Replicas] = {}
    run_policy: _RunPolicy = _RunPolicy()
    elastic_policy: _Least = _Least()
    launcher_creation_policy: str = ""

    @property
    def roles(self) -> dict[str, _Replicas]:
        roles = self.mpi_replica_specs | self.pytorch_replica_specs | self.tf_replica_specs
        return roles | self.xgb_replica_specs | self.jax_replica_specs


class KubeflowJob(Workload, frozen=True):
    """A training job. An MPIJob can make its launcher only once its workers are ready."""

    spec: _KubeflowSpec = msgspec.field(default_factory=_KubeflowSpec)

    def wave_size(self, pod: Keys, is_in_gang: Callable[[Keys], bool]) -> int:
        workers = self.spec.mpi_replica_specs.get("Worker")
        is_late = self.spec.launcher_creation_policy == "WaitForWorkersReady"
        is_launcher = pod.get(MPI_ROLE) == "launcher"
        return workers.replicas if workers and is_late and not is_launcher else 0

    def inferred_gang(self, pod: Keys) -> Inferred | None:
        spec, role = self.spec, pod.get(KUBEFLOW_ROLE, "")
        least = spec.run_policy.scheduling_policy.min_available or spec.elastic_policy.min_replicas
        master = spec.pytorch_replica_specs.get("Master")
        roles = (("master", master.replicas),) if master and role else ()
        size = least or sum(each.replicas for each in spec.roles.values())
        return Inferred(Minimum(size, roles), role)

    def pod_set_size(self, role: str) -> int:
        return sum(each.replicas for name, each in self.spec.roles.items() if name.lower() == role)


class _WorkerGroup(Model, frozen=True):
    """Some equal workers of a Ray cluster."""

    group_name: str = ""
    replicas: int = 0
    min_replicas: int = 0
    num_of_hosts: int = 1
    suspend: bool = False


class _RayClusterSpec(Model, frozen=True):
    """A RayCluster's `spec`."""

    worker_group_specs: tuple[_WorkerGroup, ...] = ()


class RayCluster(Workload, frozen=True):
    """Its gang is the head, and the least that each group of workers may have."""

    spec: _RayClusterSpec = _RayClusterSpec()

    def inferred_gang(self, pod: Keys) -> Inferred | None:
        roles, role = tuple(self._roles()), pod.get(RAY_GROUP, "")
        return Inferred(Minimum(sum(count for _, count in roles), roles if role else ()), role)

    def pod_set_size(self, role: str) -> int:
        return dict(self._roles()).get(role, 0)

    def _roles(self) -> Iterator[tuple[str, int]]:
        yield "headgroup", 1
        for group in self.spec.worker_group_specs:
            if not group.suspend:
                yield group.group_name, (group.min_replicas or group.replicas) * group.num_of_hosts


class KnativeRevision(Workload, frozen=True):
    """Its gang is the least that it scales to."""

    def inferred_gang(self, pod: Keys) -> Inferred | None:
        return Inferred(Minimum(_count(self.keys, "autoscaling.knative.dev/min-scale")))


def _count(keys: Keys, key: str) -> int:
    """Returns zero where the key is not set."""
    value = keys.get(key, "").strip() or "0"
    if not value.isdecimal() or len(value) > 9:
        raise InvalidError(f"{key} is {value[:40]!r}; write a whole number")
    return int(value)
