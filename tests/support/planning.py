"""Runs the operator's parsers, planner and actions on manifests, offline and on virtual time."""

import contextlib
import copy
import itertools
import json
import math
from types import SimpleNamespace
from unittest import mock

import msgspec

from tests.support import builders
from tests.support.fake_api import FakeApi, as_pod
from tests.support.virtual_time import VirtualLoop
from vgpu_api import names
from vgpu_api.autoscaling import OFF
from vgpu_api.k8s import objects
from vgpu_api.k8s.policies import ForeignObject, VGPUQueue
from vgpu_api.vgpunodes import VGPUNode
from vgpu_operator.actions.binding import Binder
from vgpu_operator.actions.dispatcher import Dispatcher
from vgpu_operator.actions.preempting import Preemptor
from vgpu_operator.actions.resizing import Resizer
from vgpu_operator.core.decisions import Bind, Nominate, ResizeAnswered, Unschedulable
from vgpu_operator.core.planner import Planner
from vgpu_operator.parsing import groups, policies
from vgpu_operator.parsing import nodes as parse_nodes
from vgpu_operator.parsing import pods as parse_pods
from vgpu_operator.status.pod_status import PodStatus
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.writing.throttle import Throttle
from vgpu_operator.writing.writer import Writer

__all__ = ["Plan", "as_pod"]


_readers = []


def stop_reading_owners():
    while _readers:
        (reader := _readers.pop()).cancel()
        reader.get_loop().run_ready()


def _ignore(*_, **__):
    pass


async def _permit():
    pass


class Plan:
    """A leader and its cluster. Only the API server is a stand-in, and reports are not written.

    Evicted pods stay terminating until the test removes them.
    """

    def __init__(self, policy=None, *, cpu_time=lambda: 0, autoscaling=OFF):
        self._settings = policy, cpu_time, autoscaling
        self._loop, self._jobs = VirtualLoop(), []
        self._epoch = None
        self.planner = Planner(
            policy,
            clock=self._loop.time,
            server_clock=lambda: self.server_time,
            cpu_time=cpu_time,
            autoscaling=autoscaling,
        )
        self.view = self.planner.view
        self.handlers = EventHandlers(self.planner)
        self.api = FakeApi(self._report)
        self.manifests, self._groups = self.api.manifests, {}
        self.queues, self.holds, self._nodes, self._vgpunodes = {}, [], {}, {}
        self.answers = {}
        """By pod, how its resize stands."""

        outbox = SimpleNamespace(put=_ignore, cancel=_ignore, post=_ignore, warn=_ignore)
        watches = SimpleNamespace(
            bound_pods=SimpleNamespace(listings=0, expect=_ignore),
            storage_changed=mock.sentinel.never,
        )
        writer, status = Writer(self.api, _permit), PodStatus(self.handlers, outbox)
        self.handlers.listener, self.diagnoses = status, status.diagnoses
        intents = SimpleNamespace(declared=contextlib.nullcontext, is_behind=False)
        binder = Binder(writer, intents, Throttle(math.inf, 1), self.handlers, watches, status)
        preemptor = Preemptor(writer, _permit, self.handlers, status)
        resizer = Resizer(writer, intents, outbox, self.handlers.resized)
        self._dispatcher = Dispatcher(self.planner, binder, preemptor, resizer, status)

    @property
    def now(self):
        return self._loop.now

    @now.setter
    def now(self, seconds):
        self._loop.now = seconds

    @property
    def server_time(self):
        return (self._epoch or 0) + self.now

    def set_server_time(self, seconds):
        """From now on timestamps follow virtual time. Otherwise each is a second after the last."""
        self._epoch = seconds - self.now
        self.api.clock = iter(lambda: int(self.server_time), None)

    @property
    def evicted(self):
        return [write.pod for write in self.api.writes if write.kind == "evict"]

    @property
    def terminating(self):
        return [
            name for name, it in self.manifests.items() if "deletionTimestamp" in it["metadata"]
        ]

    # What happens in the cluster.

    def add_queue(self, name, **spec):
        metadata = {"name": name, "creationTimestamp": self.api.timestamp()}
        source = msgspec.convert({"metadata": metadata, "spec": spec}, VGPUQueue)
        self.queues[name] = policies.queue(source)
        self.planner.set_queues(self.queues.values())

    def remove_queue(self, name):
        del self.queues[name]
        self.planner.set_queues(self.queues.values())

    def add_node(self, name, *sizes_mib, cards=None, status=None, **node):
        cards = cards or builders.gpus(name, *sizes_mib)
        source = msgspec.convert(builders.node(name, cards, **node), objects.Node)
        self._nodes[name] = parse_nodes.node(source)
        self.planner.set_node(name, self._nodes[name])
        if cards:
            self.set_vgpunode(builders.vgpunode(name, cards, **(status or {})))
        return [card["uuid"] for card in cards]

    def set_vgpunode(self, manifest):
        source = msgspec.convert(manifest, VGPUNode)
        self._vgpunodes[source.key] = parse_nodes.inventory(source)
        self.planner.set_inventory(source.key, self._vgpunodes[source.key])

    def add_running(self, manifest, node, containers=None, **recorded):
        manifest["metadata"].setdefault("creationTimestamp", self.api.timestamp())
        manifest["spec"]["nodeName"] = node
        manifest["status"] = {"startTime": self.api.timestamp()}
        if containers is not None:
            annotation = {"v": 1, "uid": manifest["metadata"]["name"], "containers": containers}
            manifest["metadata"]["annotations"][names.SLICES] = json.dumps(annotation | recorded)
        self.api.store(manifest)

    def submit(self, *manifests):
        """Raises the error of a pod that is invalid."""
        for manifest in manifests:
            self.api.store(manifest)
            if (seen := self.handlers.pending.get(manifest["metadata"]["uid"])) and not seen.pod:
                parse_pods.waiting(as_pod(manifest))

    def add_owner(self, manifest):
        """From the first call on, pods wait until their owners are read."""
        if not self.handlers.owners.has_reader:
            self.handlers.owners.has_reader = True
            _readers.append(self._loop.create_task(self.handlers.owners.run(self.api)))
        kind = manifest["kind"].lower()
        self.api.owners[f"{kind}s/{manifest['metadata']['name']}"] = manifest

    def set_groups(self, kind, **specs):
        sources = {name: ForeignObject(spec=spec) for name, spec in specs.items()}
        self._groups = {
            kind.key("default", n): groups.parse(kind, s, {}) for n, s in sources.items()
        }
        self.planner.set_groups(self._groups)

    def remove(self, name):
        self.handlers.bound_pod_gone(self.manifests.pop(name)["metadata"]["uid"])

    def terminate(self, name):
        self.api.terminate(name)

    def mark(self, name, mark):
        """Marks a bound pod as provisional."""
        self.manifests[name]["metadata"]["annotations"][names.PROVISIONAL] = mark
        self.api.store(self.manifests[name])

    def resize(self, name, sizes):
        self.manifests[name]["metadata"]["annotations"][names.RESIZE] = sizes
        self.api.store(self.manifests[name])

    def hang(self, kind, *pods):
        """From now on, such writes never get through: to these pods, or else to any."""
        self.fail(kind, FakeApi.HANG, *pods)

    def fail(self, kind, error, *pods):
        def interfere(write):
            return error if write.kind == kind and write.pod in (pods or [write.pod]) else None

        self.api.interfere = interfere

    def recover(self):
        self.api.interfere = lambda write: None

    def successor(self, order=list, *, prepare=_ignore, **queues):
        """A new leader, with only what the cluster stores. Keywords change queues first."""
        policy, cpu_time, autoscaling = self._settings
        plan = type(self)(policy, cpu_time=cpu_time, autoscaling=autoscaling)
        plan.api.clock, plan.api.on_bind, plan.now = (
            itertools.count(next(self.api.clock)),
            self.api.on_bind,
            7,
        )
        if self._epoch is not None:
            plan.set_server_time(self.server_time)
        plan.queues = {name: self.queues[name] for name in order(self.queues)}
        plan.planner.set_queues(plan.queues.values())
        for name, spec in queues.items():
            plan.add_queue(name, **spec)
        plan._nodes, plan._vgpunodes = dict(self._nodes), dict(self._vgpunodes)
        for name in order(self._nodes):
            plan.planner.set_node(name, self._nodes[name])
            plan.planner.set_inventory(name, self._vgpunodes.get(name))
        plan.api.moves = copy.deepcopy(self.api.moves)
        for name, moves in plan.api.moves.items():
            plan.handlers.vgpunodes[name] = msgspec.convert(
                {"status": {"usage": {"moves": json.loads(json.dumps(moves))}}}, VGPUNode
            )
        plan._groups = self._groups
        plan.planner.set_groups(self._groups)
        for owner in self.api.owners.values():
            plan.add_owner(owner)
        for name in order(self.manifests):
            plan.api.store(copy.deepcopy(self.manifests[name]))
        self._hand_over(plan)
        plan._loop.run_ready()
        prepare(plan.planner)
        plan.handlers.begin_term()
        return plan

    def _hand_over(self, successor):
        """For a subclass whose cluster stores more."""

    # What the leader does about it.

    def start(self, job):
        """Runs another of the leader's jobs beside the planner."""
        self._jobs.append(self._loop.create_task(job))

    def stop_jobs(self):
        while self._jobs:
            self._jobs.pop().cancel()
        self._loop.run_ready()

    def start_at_once(self, job):
        """Runs a job that never has to wait."""
        task = self._loop.create_task(job)
        self._loop.run_ready()
        task.result()

    def step(self):
        """Takes one step of the planner, and makes the writes that follow from it."""
        self._loop.run_ready()
        for job in self._jobs:
            assert not job.done(), job.result()
        if decision := self.planner.step():
            self.carry_out(decision)
        return decision

    def carry_out(self, decision):
        if isinstance(decision, Unschedulable) and decision.error:
            raise decision.error
        if isinstance(decision, Nominate):
            self.holds.append(decision)
        if isinstance(decision, ResizeAnswered):
            self.answers[decision.uid] = decision.answer
        self._loop.call_soon(self._dispatcher.carry_out, decision)
        self._loop.run_ready()

    def run(self):
        """Steps until nothing is left to decide. Returns the allocations that it sent to bind."""
        placed = {}
        while decision := self.step():
            if isinstance(decision, Bind):
                placed |= {pod.name: allocation for pod, allocation in decision.placements}
        return placed

    def settle(self):
        """Does the same as `run`, but the victims go."""
        placed = self.run()
        while terminating := self.terminating:
            self.remove(terminating[-1])
            placed |= self.run()
        return placed

    def place(self, manifest):
        """Returns its allocation, or None."""
        self.submit(manifest)
        return self.run().get(manifest["metadata"]["name"])

    def feasible(self, manifest):
        verdicts = self.view.verdicts(parse_pods.waiting(as_pod(manifest)))
        return {verdict.node.name for verdict in verdicts if verdict.reason is None}

    def _report(self, pod):
        if pod.spec.node_name:
            self.handlers.bound_pod(pod)
        else:
            self.handlers.pending_pod(pod)
            self.handlers.foreign_pending_pod(pod)
