"""A namespace with ResourceQuotas and controllers, around the real operator on virtual time.

The quota's arithmetic and the controllers' back-off share no code with the operator.
"""

import dataclasses
import math
import random
from unittest import mock

import msgspec

from tests.sharing.builders import member
from tests.support.planning import Plan
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_operator.actions.quota_ordering import QuotaOrdering
from vgpu_operator.webhook import quota_order
from vgpu_operator.writing.writer import Writer

TICK_S = 0.5
GPUS = "requests.vgpu.io/gpu"
# The delay after an event, and the first and the longest back-off after a refusal.
TIMING = {"Job": (1, 1, 60), "ReplicaSet": (0, 0.005, 1000), "Other": (0, 0.005, 1000)}
VERSIONS = {"Job": "batch/v1", "ReplicaSet": "apps/v1", "Other": "example.com/v1"}


@dataclasses.dataclass(frozen=True)
class Shape:
    gpu: int = 1
    cpu: int = 1
    urgent: bool = False

    def uses(self, key):
        return {GPUS: self.gpu, "requests.cpu": self.cpu, "pods": 1}[key]


@dataclasses.dataclass(eq=False)
class Workload:
    """A controller, which makes its pods in order and stops at a refusal."""

    name: str
    shapes: list
    size: int
    kind: str | None = "Job"  # None for bare pods, which are tried once.
    priority: int = 0
    runs_s: float = 10
    syncs_at: float = 0
    refusals: int = 0
    pods: dict = dataclasses.field(default_factory=dict)  # By index, the name.
    started: float | None = None
    is_done: bool = False
    last_refusal: str = ""


class World:
    def __init__(self, hard, *, seed=0, gpus=16, webhook=True):
        self.rng, self.has_webhook = random.Random(seed), webhook
        self.workloads, self.evicted, self.writes, self.now = {}, [], 0, 0
        self.quotas = {"all": (hard, False)}
        """By name, the keys, and whether only urgent pods count."""
        self.annotations = {}
        self._serial = 0
        self.plan = Plan()
        self.plan.add_node("n", *[1000] * gpus, allocatable={"cpu": "1000"})
        self._lead()

    def add(self, name, shapes, size=None, **fields):
        shapes = [Shape()] * shapes if isinstance(shapes, int) else shapes
        workload = Workload(name, shapes, len(shapes) if size is None else size, **fields)
        workload.syncs_at = max(workload.syncs_at, self.now)
        self.workloads[name] = workload
        return workload

    def fail_over(self):
        self.plan = self.plan.successor()
        self.plan.now = self.now
        self._lead()

    def run(self, seconds, until=lambda: False):
        """Returns whether `until` came true."""
        end = self.now + seconds
        while self.now < end and not until():
            self.tick()
        return bool(until())

    def tick(self):
        self.plan.now = self.now = self.now + TICK_S
        self.publish()  # So what was freed shows a tick late.
        due = [w for w in self.workloads.values() if w.syncs_at <= self.now and not w.is_done]
        for workload in due:
            workload.syncs_at = math.inf
        while due:
            if not self.create_one(workload := self.rng.choice(due)):
                due.remove(workload)
        self.plan.run()
        for workload in self.workloads.values():
            self._advance(workload)

    def create_one(self, workload):
        index = next((n for n in range(len(workload.shapes)) if n not in workload.pods), None)
        if index is None:
            workload.refusals = 0
            return False
        shape, manifest = workload.shapes[index], self._manifest(workload, index)
        if refusal := self._refusal(manifest, shape):
            workload.last_refusal = refusal
            if workload.kind:
                _, first_s, longest_s = TIMING[workload.kind]
                # A quick controller has been refused this often within one tick.
                workload.refusals = max(workload.refusals + 1, 1 if first_s == 1 else 7)
                pause_s = min(longest_s, first_s * 2 ** min(30, workload.refusals - 1))
                workload.syncs_at = min(workload.syncs_at, self.now + pause_s)
            return False
        workload.pods[index] = manifest["metadata"]["name"]
        for (name, key), used in self._used.items():
            self._used[name, key] = used + self._counted(name, key, shape)
        self.publish(recount=False)
        self.plan.submit(manifest)
        self._notify(workload)
        return True

    def lose(self, workload, index):
        name = workload.pods.pop(index)
        self.plan.remove(name)
        self._notify(workload)

    def publish(self, *, recount=True):
        if recount:
            shapes = [w.shapes[n] for w in self.workloads.values() for n in w.pods]
            self._used = {
                (name, key): sum(self._counted(name, key, shape) for shape in shapes)
                for name, (hard, _) in self.quotas.items()
                for key in hard
            }
        stored = []
        for name, (hard, is_scoped) in self.quotas.items():
            scope = {"scopeName": "PriorityClass", "operator": "In", "values": ["urgent"]}
            body = {
                "metadata": {
                    "namespace": "default",
                    "name": name,
                    "annotations": self.annotations.get(name, {}),
                },
                "spec": {"hard": hard, "scopeSelector": {"matchExpressions": [scope] * is_scoped}},
                "status": {"used": {key: self._used[name, key] for key in hard}},
            }
            stored.append(msgspec.convert(body, ResourceQuota))
        self.plan.handlers.gang_pods.set_quotas(stored)

    def can_ever_fit(self, workload):
        return all(
            sum(self._counted(name, key, shape) for shape in workload.shapes) <= most
            for name, (hard, _) in self.quotas.items()
            for key, most in hard.items()
        )

    def reason_of(self, workload):
        return self.plan.diagnoses[next(iter(workload.pods.values()))].text

    @property
    def marked(self):
        return [name for name, annotations in self.annotations.items() if annotations]

    def _counted(self, name, key, shape):
        return shape.uses(key) if shape.urgent or not self.quotas[name][1] else 0

    def _refusal(self, manifest, shape):
        try:
            if self.has_webhook:
                quota_order.check(self.plan.handlers.gang_pods, {"vgpu"}, manifest)
        except quota_order.ForbiddenError as error:
            return str(error)
        for (name, key), used in self._used.items():
            more = self._counted(name, key, shape)
            if more and used + more > self.quotas[name][0][key]:
                return "exceeded quota"
        return ""

    def _manifest(self, workload, index):
        self._serial += 1
        shape, gang = workload.shapes[index], workload.name if workload.size else None
        manifest = member(
            f"{workload.name}-{self._serial}",
            gang=gang,
            size=workload.size,
            priority=workload.priority,
            spec={"priorityClassName": "urgent"} if shape.urgent else {},
            cpu=shape.cpu,
            **({"gpu": shape.gpu} if shape.gpu else {}),
        )
        if kind := workload.kind:
            owner = {"apiVersion": VERSIONS[kind], "kind": kind, "controller": True}
            named = {"name": workload.name, "uid": workload.name}
            manifest["metadata"]["ownerReferences"] = [owner | named]
        return manifest

    def _notify(self, workload):
        if workload.kind:
            workload.syncs_at = min(workload.syncs_at, self.now + TIMING[workload.kind][0])

    def _advance(self, workload):
        manifests = [self.plan.manifests[name] for name in workload.pods.values()]
        if sum("nodeName" in each["spec"] for each in manifests) == len(workload.shapes):
            workload.started = workload.started or self.now
            if self.now >= workload.started + workload.runs_s:
                workload.is_done = True
                for index in list(workload.pods):
                    self.lose(workload, index)

    def _lead(self):
        plan = self.plan
        ordering = QuotaOrdering(Writer(self, mock.AsyncMock()), plan.handlers, lambda event: None)
        self.publish()
        plan.start(ordering.run())
        plan.run()

    # The API server, as far as the operator writes to it for this.

    def _owner_of(self, path):
        name = path.split("/")[-2]
        return self.workloads[name.partition("-")[0]], name

    async def find(self, path, kind):
        return await self.plan.api.find(path, kind)

    async def patch(self, path, body):
        self.writes += 1
        annotations = {
            key: value for key, value in body["metadata"]["annotations"].items() if value
        }
        if "/resourcequotas/" in path:
            self.annotations[path.split("/")[-2]] = annotations
            self.publish(recount=False)
            return
        workload, name = self._owner_of(path)
        if manifest := self.plan.manifests.get(name):
            manifest["metadata"]["annotations"] |= annotations
            self.plan.submit(manifest)
        self._notify(workload)

    async def post(self, path, body):
        self.writes += 1
        workload, name = self._owner_of(path)
        assert workload.kind
        assert "nodeName" not in self.plan.manifests[name]["spec"]
        self.evicted.append(name)
        self.lose(workload, next(n for n, pod in workload.pods.items() if pod == name))
