"""Gives running containers the sizes that the operator has recorded, and says when they hold.

A cap below what is in use breaks the container's next call. So in a shrink the cap follows the use
down, and the container keeps its larger slice, also for the watchdog, until both have arrived.
"""

import collections
import dataclasses
import logging
from collections.abc import Mapping, Sequence

import msgspec

from vgpu_agent.enforcement.enforcer import Enforcer
from vgpu_agent.gpus.cards import Reading
from vgpu_agent.slices import checks
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, Holdings, own_loads
from vgpu_agent.slices.size_files import SizeFiles
from vgpu_api import asks, claims, names, resizes, slices
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.quantity import MIB
from vgpu_api.resizes import Record
from vgpu_api.slices import Slice
from vgpu_api.vgpunodes import ResizeReport

log = logging.getLogger(__name__)

_POLLS_TO_AGREE = 2
_POLLS_BETWEEN_FIGURES = 12  # Each new figure costs a write to the VGPUNode, and one to the pod.


@dataclasses.dataclass
class _Shrink:
    """What the polls have shown of a container that shrinks."""

    polls_within: int = 0
    polls_blocked: int = 0
    obstacle: str = ""
    left_behind: Sequence[int] = ()
    """What the library counted at the last poll, if NVML then listed no process."""

    def block(self, obstacle: str) -> None:
        if not self.polls_blocked % _POLLS_BETWEEN_FIGURES:
            self.obstacle = obstacle
        self.polls_within, self.polls_blocked = 0, self.polls_blocked + 1


class Resizer:
    """Takes each resized pod of this node to its latest revision."""

    def __init__(self, checkpoint: Checkpoint, enforcer: Enforcer, size_files: SizeFiles) -> None:
        self.reports: tuple[ResizeReport, ...] = ()
        self.spare: collections.Counter[str] = collections.Counter()
        """By resource, what shrunk pods have freed but the kubelet still counts as requested."""
        self._checkpoint = checkpoint
        self._enforcer = enforcer
        self._size_files = size_files
        self._applied: set[Grant] = set()
        self._shrinks: dict[Grant, _Shrink] = {}

    def reconcile(self, pods: Sequence[Pod], ceilings_mib: Mapping[str, int]) -> None:
        self._size_files.keep_only({grant.uid for grant in self._checkpoint.all()})
        reports, self.spare = [], collections.Counter()
        for pod in pods:
            if (record := resizes.record_of(pod)).revision:
                try:
                    self.spare += self._spare_of(pod, ceilings_mib)
                    self._take_up(pod, record, pods, ceilings_mib)
                    reports.append(self._apply(pod, record, pods))
                except (InvalidError, OSError) as error:
                    reports.append(ResizeReport(record.uid, record.revision, obstacle=str(error)))
        self.reports = tuple(sorted(reports, key=lambda report: report.uid))
        if self._applied:
            self._applied.intersection_update(self._checkpoint.all())

    def observe(
        self, pods: Mapping[str, Pod], readings: Mapping[str, Reading], *, has_spare: bool
    ) -> None:
        """Takes each shrink a step further, after a poll.

        `has_spare` says whether the Node's totals include `spare`. A shrink ends a poll after they
        do, so the kubelet knows of the freed memory before a pod that needs it comes.
        """
        shrinking = [grant for grant in self._checkpoint.all() if grant.target]
        users = self._checkpoint.users(pods.values()) if shrinking else {}
        self._shrinks = {g: self._shrinks.get(g) or _Shrink() for g in shrinking if g.key in users}
        for grant, shrink in self._shrinks.items():
            pod, container = users[grant.key][-1]
            if obstacle := self._follow_use(grant, container, shrink, readings):
                shrink.block(obstacle)
            elif has_spare and self._enforcer.driver_limits.has_set(pod, grant):
                shrink.polls_within += 1
                shrink.polls_blocked, shrink.obstacle = 0, ""
            if shrink.polls_within >= _POLLS_TO_AGREE:
                self._checkpoint.add(msgspec.structs.replace(grant, slices=grant.target, target=()))
                log.info("shrank %s %s", grant.holder, slices.describe({grant.name: grant.target}))

    def _take_up(
        self, pod: Pod, record: Record, pods: Sequence[Pod], ceilings_mib: Mapping[str, int]
    ) -> None:
        """Brings the pod's grants to the revision, or raises InvalidError and changes none."""
        grants = self._resizable(pod, pods)
        behind = {name: each for name, each in grants.items() if each.revision < record.revision}
        if not behind:
            return
        booked = slices.of_pod(pod)
        revised = [
            _revised(old, name, booked.get(name, ()), record) for name, old in behind.items()
        ]
        if any(new.slices != old.slices for new, old in zip(revised, behind.values(), strict=True)):
            wanted: Holdings = {
                record.uid: own_loads(pod, booked),
                **{each.key: slices.loads(each.slices) for each in revised if each.is_claim},
            }
            checks.check_room(wanted, self._checkpoint.holdings(pods), ceilings_mib)
        for grant in revised:
            self._checkpoint.add(grant)

    def _resizable(self, pod: Pod, pods: Sequence[Pod]) -> dict[str, Grant]:
        """By container: the grants of its limits, and the parts of GPUs that it alone claims."""
        grants = dict(self._checkpoint.by_pod.get(pod.metadata.uid, {}))
        if not (claimed := self._checkpoint.claimed_by(pod)):
            return grants
        users, booked = self._checkpoint.users(pods), slices.of_pod(pod)
        lasting = {each.name for each in pod.spec.lasting_containers}
        for name in claimed.keys() & lasting:
            if (grant := claimed[name][0]).whole:
                continue
            sharers = [u for u in users[grant.key] if u.pod is not pod or u.container in lasting]
            if len(sharers) == 1 or grant.revision:
                grants[name] = grant
            elif booked.get(name) != grant.slices or name in resizes.record_of(pod).shrinking:
                raise InvalidError(f"container {name} shares its claim, so it cannot be resized")
        return grants

    def _apply(self, pod: Pod, record: Record, pods: Sequence[Pod]) -> ResizeReport:
        booked = slices.of_pod(pod)
        if missing := booked.keys() - self._checkpoint.grants_of(pod).keys():
            # A claim is prepared only after its pod has been admitted.
            if pod.status.start_time and (lost := missing & claims.by_limits(pod, booked).keys()):
                raise InvalidError(f"the agent has no record of {min(lost)}; recreate the pod")
            return ResizeReport(record.uid, record.revision)
        grants = self._resizable(pod, pods)
        for grant in set(grants.values()) - self._applied:
            self._enforcer.preload.set_limits(grant)
            # A container must not be told of more memory before it can have that.
            if grant.target or self._enforcer.driver_limits.has_set(pod, grant):
                self._size_files.write(grant)
                self._applied.add(grant)
        done = all(
            each.revision == record.revision and each in self._applied and not each.target
            for each in grants.values()
        )
        obstacles = (self._shrinks[g].obstacle for g in grants.values() if g in self._shrinks)
        return ResizeReport(record.uid, record.revision, done, next(filter(None, obstacles), ""))

    def _follow_use(
        self, grant: Grant, container: str, shrink: _Shrink, readings: Mapping[str, Reading]
    ) -> str:
        """Lowers the caps as far as the use allows, and returns what keeps them from the target."""
        used = []
        for held in grant.slices:
            if (mib := self._used_by(grant, held.gpu, readings.get(held.gpu))) is None:
                shrink.left_behind = ()
                return f"NVML does not say what container {container} uses of GPU {held.gpu}"
            used.append(mib)
        self._enforcer.driver_limits.follow(grant, used)
        ended = () if any(used) else shrink.left_behind
        try:
            counted = self._enforcer.preload.set_limits(grant, ended=ended)
        except OSError as error:
            return str(error)
        shrink.left_behind = () if any(used) else counted
        in_use = used if counted == ended else map(max, used, counted)
        for target, mib in zip(grant.target, in_use, strict=True):
            if mib > target.memory_mib:
                return (
                    f"container {container} uses {mib} MiB of GPU {target.gpu}, and shrinks "
                    f"once it has freed all but {target.memory_mib}"
                )
        return ""

    def _used_by(self, grant: Grant, gpu: str, reading: Reading | None) -> int | None:
        """The MiB in use, or None. Processes of unknown owners count, as they may be its own."""
        processes = reading.processes if reading else None
        if processes is None or any(each.memory_mib is None for each in processes):
            return None
        measured, grants_of = self._enforcer.measured, self._checkpoint.grants_of
        on_gpu = (use for use in measured.uses if use.gpu == gpu)
        uses = (use for use in on_gpu if grants_of(use.pod).get(use.container) == grant)
        ownerless = measured.ownerless.get(gpu, ())
        return sum(u.memory_mib for u in uses) + sum(each.memory_mib or 0 for each in ownerless)

    def _spare_of(self, pod: Pod, ceilings_mib: Mapping[str, int]) -> collections.Counter[str]:
        spare, held = collections.Counter[str](), self._checkpoint.slices_of(pod)
        for ask in asks.of_pod(pod.spec):
            grant = self._checkpoint.of(pod.metadata.uid, ask.container)
            for each in grant.wanted if grant else held.get(ask.container, ()):
                percent = 100 * each.memory_mib // (ceilings_mib.get(each.gpu) or each.memory_mib)
                spare[names.MEMORY] += max(0, ask.memory_mib - each.memory_mib) * MIB
                spare[names.MEMORY_PERCENT] += max(0, ask.memory_percent - percent)
        return spare


def _revised(grant: Grant, container: str, booked: Sequence[Slice], record: Record) -> Grant:
    """The grant at the record's revision. A growth applies at once, and a shrink is a target."""
    goal = resizes.at_most(booked, record.shrinking.get(container))
    if not resizes.differ_only_in_memory(goal, grant.slices):
        raise InvalidError(f"{names.SLICES} has other GPUs than were given; recreate the pod")
    if goal != grant.slices and grant.library and not grant.is_seeded:
        raise InvalidError(
            f"the cap of container {container} cannot be changed, as an older agent started "
            "it or its library is of an unknown version; recreate the pod"
        )
    pairs = zip(goal, grant.slices, strict=True)
    held = tuple(max(pair, key=lambda each: each.memory_mib) for pair in pairs)
    target = goal if held != goal or container in record.shrinking else ()
    return msgspec.structs.replace(grant, slices=held, target=target, revision=record.revision)
