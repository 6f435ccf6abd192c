"""One run: churn with faults, then rest with a full cluster, then rest with an empty one."""

import asyncio
import time

import psutil

from tests.soak import at_rest, reservations
from tests.soak.faults import Faults
from tests.soak.rig import Rig
from tests.soak.workload import Workload
from vgpu_api.process import tasks

_STEADY_S = 2
_WARM_AFTER_PODS = 500  # Memory is judged only where the first quarter of the run has as many.
_REPORT_EVERY_S = 30
_STALLED_AFTER_LAGS = 40  # Enough for two failovers and a restart of the API server.


class Soak:
    """Plays one run, and reports what occurred in it."""

    def __init__(
        self, folder, *, seed, pods, faults, lag_s, nodes=10, settle_s=180, stop_after=1, say=print
    ):
        self.rig = Rig(folder, seed, nodes, lag_s)
        self.faults = Faults(self.rig, seed)
        self.violations = self.rig.auditor.violations
        self._auditor = self.rig.auditor
        self._seed, self._pods, self._fault_count = seed, pods, faults
        self._settle_s, self._stop_after = settle_s, stop_after
        self._longest_pause_s = 0
        self._say = self._auditor.note = say

    async def run(self):
        self._began = time.monotonic()
        async with self.rig.running():
            self._workload = Workload(self.rig, self._seed)
            self._memory = {program: [] for program in self.rig.veterans}
            await tasks.race(
                self.rig.audit(),
                self._workload.remove_finalizers(),
                self._until_violation(),
                self._play(),
            )
        for log in sorted((self.rig.processes.folder / "logs").iterdir()):
            if "Traceback" in log.read_text():
                self.violations.append(f"crash: {log.name} has a traceback")
        self._summarise()

    async def _until_violation(self):
        told = 0
        while told < self._stop_after:
            await asyncio.sleep(0.5)
            self._auditor.resolve_doubts()
            if len(self.violations) > told:
                self._say(f"{self.violations[told]}; see {self.rig.save_history(told)}")
                told = len(self.violations)

    async def _play(self):
        await self._settle("before the first pod", self._disorder)
        idle = await self._task_counts()
        self.rig.begin_churn()
        reserving = reservations.churn(self.rig.kube, self._seed)
        watching = self._measure(), self._watch_for_a_stall()
        await tasks.race(self._workload.churn(), reserving, self._inject(), *watching)
        self.rig.end_churn()
        await self._settle("after the last fault", self._disorder)
        await self._workload.overfill()
        await self._workload.ask_for_resizes()
        await self._workload.starve()
        await self._settle("with the cluster overfull", self._disorder_or_no_fence)
        await self._drain_a_fence()
        await self._workload.thin_out()
        await self._settle("with room freed", self._disorder)
        await self._workload.clear()
        await self._settle("with every pod deleted", self._disorder)
        await self._settle("in its task counts", lambda: self._new_tasks(idle))
        for name, count in (await self._task_counts()).items():
            self._say(f"  tasks of {name}: {idle[name]:g} before, {count:g} after")
        for program, samples in self._memory.items():
            early, late = at_rest.memory_mib(samples)
            self._say(f"  memory of {program.name}: {early:.1f} MiB early, {late:.1f} MiB late")
            if self._pods >= _WARM_AFTER_PODS * 4:
                self.violations += at_rest.new_memory(program.name, samples)

    async def _drain_a_fence(self):
        """Pods with a guarantee can pass the fence and take its room, so that can take rounds."""
        owner = self._workload.starved_fence.owner.uid
        await self._workload.ungate()
        await self._settle("with the gates lifted", self._disorder)
        while (fence := self._workload.starved_fence) and fence.owner.uid == owner:
            await self._workload.drain(fence)
            await self._settle("with a fence drained", self._disorder)

    async def _inject(self):
        await self.faults.inject(self._fault_count, lambda: self._workload.submitted / self._pods)
        while self._workload.submitted < self._pods:
            await asyncio.sleep(0.1)

    async def _measure(self):
        while True:
            for _ in range(_REPORT_EVERY_S):
                for program, samples in self._memory.items():
                    samples.append(psutil.Process(program.process.pid).memory_info().rss)
                await asyncio.sleep(1)
            self._say(self._progress())

    async def _watch_for_a_stall(self):
        """The next fault can end a stall, so no check at rest would find it."""
        tally = self._auditor.tally
        while True:
            bound, since = tally["bound"], time.monotonic()
            while tally["bound"] == bound:
                await asyncio.sleep(0.5)
                self._longest_pause_s = max(self._longest_pause_s, time.monotonic() - since)
                if time.monotonic() - since > _STALLED_AFTER_LAGS * self._auditor.lag_s:
                    self._auditor.flag("stalled", f"no bind for {self._longest_pause_s:.0f} s")
                    break

    async def _settle(self, when, find_problems):
        """Waits until nothing has been wrong for a moment. What stays wrong is a violation."""
        began = last_wrong = time.monotonic()
        while time.monotonic() - last_wrong < _STEADY_S:
            if problems := await find_problems():
                last_wrong = time.monotonic()
                if last_wrong - began > self._settle_s:
                    self.violations += problems
                    self._stop_after = 0
                    await asyncio.Future()
            await asyncio.sleep(0.5)
        pods = self._auditor.pods.values()
        self._say(
            f"In order {when}, after {last_wrong - began:.0f} s: "
            f"{sum(pod.holds for pod in pods)} pods run and {sum(pod.waits for pod in pods)} wait"
        )

    async def _disorder(self):
        auditor, leader = self._auditor, await self.rig.leader()
        problems = await self.rig.out_of_service()
        samples = [(each.name, each.labels, each.value) for each in await leader.samples()]
        problems += [*auditor.loose_ends(), *at_rest.unplaced(auditor), *at_rest.ungrown(auditor)]
        problems += at_rest.misbooked(auditor, samples)
        for node in self.rig.nodes:
            problems += at_rest.wrong_grants(auditor, node.name, node.grants)
        return problems

    async def _disorder_or_no_fence(self):
        problems = await self._disorder()
        if not self._workload.starved_fence:
            problems.append("left waiting: the starved pods have no fence")
        return problems

    async def _task_counts(self):
        """A leader has more tasks than a standby, so the operators are compared by role."""
        leader = await self.rig.leader()
        programs = {"the leader" if o is leader else "the standby": o for o in self.rig.operators}
        programs |= {node.agent.name: node.agent for node in self.rig.nodes}
        return {name: await each.metric("vgpu_asyncio_tasks") for name, each in programs.items()}

    async def _new_tasks(self, idle):
        counts = (await self._task_counts()).items()
        return [each for name, now in counts for each in at_rest.new_tasks(name, idle[name], now)]

    def _progress(self):
        tally = ", ".join(f"{count} {what}" for what, count in self._auditor.tally.items())
        return (
            f"{time.monotonic() - self._began:.0f} s: {self._workload.submitted} pods ({tally}), "
            f"{self.faults.done.total()} faults"
        )

    def _summarise(self):
        links = self.rig.links
        late = [status for link in links for status in link.late_answers]
        self._say(self._progress())
        for name, count in sorted(self.faults.done.items()):
            self._say(f"  {count} x {name}")
        for name, count in sorted(self._auditor.features.items()):
            self._say(f"  {count} {name}")
        self._say(
            f"  {sum(link.replies_lost for link in links)} replies lost, "
            f"{sum(link.turned_away for link in links)} requests answered with 429, "
            f"{len(late)} Bindings of deposed leaders delivered late, {late.count(201)} landed"
        )
        self._say(f"  {self._longest_pause_s:.0f} s was the longest time without a bind")
        failures = self._auditor.failures
        self._say(
            f"  {failures.unforeseeable.total()} pods failed at admission in an outage that the "
            f"operator could not yet know of, and {failures.residents} had run until a reboot"
        )
        for cause, count in failures.unforeseeable.most_common():
            self._say(f"    {count} in {cause}")
        meetings = self._auditor.rivals.meetings
        self._say(f"  {meetings.total()} times, a pod of ours met one of kube-scheduler's")
        for kind, count in meetings.most_common():
            self._say(f"    {count} met {kind}")
        for violation in self.violations[:10]:
            self._say(f"VIOLATION {violation}")
        self._say(f"Seed {self._seed}: {len(self.violations) or 'no'} violations")
