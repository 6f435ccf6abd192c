"""The fields of a Job, and of its pods, that decide what an eviction costs it."""

import signal

import msgspec

from vgpu_api.k8s.objects import Condition, Metadata, Model, Object, Owner

TRACKING_FINALIZER = "batch.kubernetes.io/job-tracking"
CONTROLLER_UID = "batch.kubernetes.io/controller-uid"  # The label by which a Job selects its pods.

_KILLED = frozenset(128 + number for number in (signal.SIGTERM, signal.SIGKILL))


class _ExitCodes(Model, frozen=True):
    """The exit codes that a rule matches, or those that it does not."""

    operator: str
    values: frozenset[int] = frozenset()

    def matches(self, code: int) -> bool:
        return (code in self.values) == (self.operator == "In")


class _Rule(Model, frozen=True):
    """One rule of a pod failure policy."""

    action: str
    on_exit_codes: _ExitCodes | None = None
    on_pod_conditions: tuple[Condition, ...] | None = None


class _PodFailurePolicy(Model, frozen=True):
    """What a Job does about a failed pod."""

    rules: tuple[_Rule, ...] | None = None


class _JobSpec(Model, frozen=True):
    """A Job's spec."""

    pod_failure_policy: _PodFailurePolicy = _PodFailurePolicy()


class Job(Object, frozen=True):
    """A batch/v1 Job."""

    spec: _JobSpec = _JobSpec()

    @property
    def has_rule_for_disruptions(self) -> bool:
        conditions = (each for rule in self._rules for each in rule.on_pod_conditions or ())
        return any((each.type, each.status) == ("DisruptionTarget", "True") for each in conditions)

    @property
    def fails_if_a_pod_is_killed(self) -> bool:
        """Whether a FailJob rule matches a container that SIGTERM or SIGKILL has ended."""
        fatal = (rule.on_exit_codes for rule in self._rules if rule.action == "FailJob")
        return any(codes.matches(code) for codes in fatal if codes for code in _KILLED)

    @property
    def _rules(self) -> tuple[_Rule, ...]:
        return self.spec.pod_failure_policy.rules or ()


class _PodMetadata(Metadata, frozen=True):
    """A pod's metadata, with the fields that the watches of all pods need not keep."""

    finalizers: tuple[str, ...] = ()


class _PodSpec(Model, frozen=True):
    """A pod's node."""

    node_name: str = ""


class _PodStatus(Model, frozen=True):
    """A pod's phase."""

    phase: str = ""


class JobPod(Object, frozen=True):
    """Any pod, as the Job controller sees it."""

    metadata: _PodMetadata = msgspec.field(default_factory=_PodMetadata)
    spec: _PodSpec = _PodSpec()
    status: _PodStatus = _PodStatus()

    @property
    def finished(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def job(self) -> Owner | None:
        """The reference to its controller, where that is a Job."""
        for owner in self.metadata.owner_references:
            if owner.controller and (owner.api_version, owner.kind) == ("batch/v1", "Job"):
                return owner
        return None
