"""Notices pods whose GPU is gone. It warns and reports; only the operator evicts."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping

from vgpu_agent.gpus import absence
from vgpu_agent.gpus.absence import Absence
from vgpu_agent.gpus.faults import Fault
from vgpu_agent.gpus.sensor import Survey
from vgpu_api.client.events import Event, Subject
from vgpu_api.k8s.pods import Pod
from vgpu_api.vgpunodes import REPEAT_REPORT_S, StrandedPod

# Every poll in this time must agree, so that one wrong poll evicts nobody.
EVICT_AFTER_S = {Absence.MISSING: 30, Absence.PARTITIONED: 30, Absence.LOST: 300}


@dataclasses.dataclass
class _Case:
    """One pod's GPU has been absent in the same way in every poll since `since`."""

    gpu: str
    absence: Absence
    since: float
    report: StrandedPod | None = None

    def __str__(self) -> str:
        return f"GPU {self.gpu} {self.absence.value}"


class StrandedPods:
    """Follows the pods of absent GPUs from poll to poll."""

    def __init__(self, record: Callable[[Event], object]) -> None:
        self._record = record
        self._cases: dict[str, _Case] = {}

    @property
    def reports(self) -> tuple[StrandedPod, ...]:
        return tuple(case.report for case in self._cases.values() if case.report)

    def observe(
        self,
        pods: Iterable[tuple[Pod, Iterable[str]]],
        survey: Survey,
        faults: Mapping[str, Fault],
        now: float,
    ) -> None:
        """`pods` has each pod with the UUIDs of its GPUs."""
        before, self._cases = self._cases, {}
        for pod, gpus in pods:
            cases = [
                _Case(gpu, found, now)
                for gpu in sorted(gpus)
                if (found := absence.of(gpu, survey, faults.get(gpu)))
            ]
            if not cases or pod.metadata.deletion_timestamp:
                continue
            case, known = cases[0], before.get(pod.metadata.uid)
            if known and (known.gpu, known.absence) == (case.gpu, case.absence):
                case = known
            else:
                self._warn(pod, case)
            self._cases[pod.metadata.uid] = case
            seconds = int(now - case.since)
            due = case.report.seconds + REPEAT_REPORT_S if case.report else 0
            if _has_controller(pod) and seconds >= max(due, EVICT_AFTER_S[case.absence]):
                case.report = StrandedPod(pod.metadata.uid, str(case), seconds)

    def interrupt(self) -> None:
        """Starts all cases again, since a GPU may have been back while NVML was unavailable."""
        self._cases = {}

    def _warn(self, pod: Pod, case: _Case) -> None:
        outlook = "The pod has no controller and is left alone; create it again"
        if _has_controller(pod):
            outlook = f"Unless it is back in {EVICT_AFTER_S[case.absence]} s, the pod is evicted"
        self._record(Event(Subject.of("Pod", pod), "GPUGone", f"{case}. {outlook}."))


def _has_controller(pod: Pod) -> bool:
    return any(owner.controller for owner in pod.metadata.owner_references)
