"""Judges every state that the pods ever had, in the order in which the API server stored them.

No fault excuses anything here: a Binding of a deposed leader counts like any other.
"""

import collections

from tests.soak.claims import Claims
from tests.soak.evictions import Evictions
from tests.soak.failures import Failures
from tests.soak.neighbours import Neighbours
from tests.soak.nodes import NodeHistory
from tests.soak.records import AGENTS, NICS, POOL, Fence, Pod, excess, mib_of
from tests.soak.reservations import Reservations
from tests.soak.resizes import Resizes
from tests.soak.rivals import Rivals


class Gang:
    """The pods of one gang, and whether they have run together."""

    def __init__(self):
        self.pods = {}
        self.ran = False
        """All of it was admitted, and no eviction has since taken a pod that it needed."""
        self._mishaps = 0

    @property
    def size(self):
        return sum(pod.stays or pod.phase == "Succeeded" for pod in self.pods.values())

    @property
    def missing(self):
        return max((pod.gang_min for pod in self.pods.values()), default=0) - self.size

    @property
    def is_bound(self):
        return any(pod.stays for pod in self.pods.values())

    @property
    def is_partial(self):
        return self.is_bound and not self.ran

    def review(self, *, evicted, lost):
        """A pod that was surplus when its eviction began may be needed by the time that lands."""
        self._mishaps += lost
        arriving = sum(pod.stays and not pod.admitted for pod in self.pods.values())
        if self.missing + arriving <= 0:
            self.ran = True
        elif (evicted and self.missing > self._mishaps) or not self.is_bound:
            self.ran = False


class Auditor:
    """Takes in what the API server, the links and the kubelets saw, and notes each violation."""

    def __init__(self, rules, lag_s):
        """`lag_s` is how long an operator may take to act on what its watches bring."""
        self.rules = rules
        self.lag_s = lag_s
        self.violations = []
        self.note = lambda what: None
        """Gets what is no violation, but worth a look."""
        self.tally = collections.Counter()
        self.failures = Failures(self)
        self.features = collections.Counter()
        self.pods = {}
        self.nodes = collections.defaultdict(NodeHistory)
        self.sent = collections.defaultdict(list)
        """By UID, the Bindings that the operators sent, whatever became of them."""
        self.neighbours = Neighbours(self)
        self.reservations = Reservations(self)
        self.claims = Claims(self)
        self.evictions = Evictions(self)
        self.resizes = Resizes(self)
        self.rivals = Rivals(self)
        self.gangs = collections.defaultdict(Gang)
        self.booked = collections.Counter()
        self.nics = collections.Counter()
        self._sharers = collections.Counter()
        self.queues = collections.Counter()
        self.queues_in_pool = collections.Counter()
        self.namespaces = collections.Counter()
        self.as_bound = {}
        self._landed = {}
        self._admissions = collections.deque()
        self._granted = {}

    @property
    def fences(self):
        return [
            Fence(pod, name, pod.load(slices) - pod.load(pod.slices))
            for name, node in self.nodes.items()
            for uid, slices in node.fences.items()
            if (pod := self.pods.get(uid))
        ]

    def see_binding(self, sent):
        self.sent[sent.uid].append(sent)

    def see_node(self, kind, body):
        self.nodes[body["metadata"]["name"]].see_node(kind, body)

    def see_vgpunode(self, kind, body):
        node = self.nodes[body["metadata"]["name"]]
        fenced, replaced = node.fences.keys(), node.replaced
        node.see_vgpunode(kind, body)
        self.features["fences"] += len(node.fences.keys() - fenced)
        grown = (self.pods.get(uid) for uid in node.fences.keys() - fenced)
        self.features["fences for a growth"] += sum(bool(pod and pod.node) for pod in grown)
        self.features["fences for a replacement"] += len(node.replaced - replaced)
        self.evictions.judge_held_room(body.get("status", {}).get("usage", {}).get("moves", {}))

    def see_pod(self, kind, body):
        pod = Pod(body)
        if pod.namespace == AGENTS:
            self.nodes[pod.node].see_agent(kind, body)
            return
        before = self.pods.pop(pod.uid, None)
        if before:
            self._count(before, -1)
            self._note_changes(before, pod, gone=kind == "DELETED")
        if kind != "DELETED":
            self.pods[pod.uid] = pod
            self._count(pod, 1)
        self.tally["created"] += before is None
        if pod.is_foreign:
            self.rivals.see(before, pod)
        elif pod.node and pod.uid not in self.as_bound:
            self.as_bound[pod.uid] = pod
            self._judge_binding(pod)
        elif before:
            self.resizes.see(before, pod)
            if pod.uid in self._granted and pod.slices != before.slices:
                self._granted[pod.uid] &= pod.load(pod.slices)
        if pod.phase == "Failed" and before and before.phase != "Failed":
            self.tally["failed at admission"] += 1
            self._judge_admissions()
            self.failures.judge(pod, self._landed[pod.uid], had_run=pod.uid in self._granted)
        left = bool(before and before.stays) and (kind == "DELETED" or not pod.stays)
        was_alive = before and (before.stays or before.waits)
        if pod.evicted and was_alive and (kind == "DELETED" or pod.terminating):
            self.evictions.see_eviction(pod)
        if pod.gang:
            self._follow_gang(pod, gone=kind == "DELETED", left=left)
        self._judge_admissions()

    def admitted(self, admission):
        self._admissions.append(admission)
        self._judge_admissions()

    def resolve_doubts(self):
        for part in self.neighbours, self.reservations, self.evictions:
            part.resolve_doubts()

    def loose_ends(self):
        """What may be so for a while, but must not stay so."""
        for name, gang in self.gangs.items():
            if gang.is_partial:
                yield f"partial gang: {name} lacks {gang.missing} of its pods"
        for pod in self.pods.values():
            if pod.holds and (pod.terminating or pod.phase == "Pending"):
                yield f"stuck: {pod.name} neither runs on {pod.node} nor leaves"
        for pod in self.neighbours.doubted:
            yield f"in doubt: the neighbours of {pod.name}"
        for part in self.reservations, self.claims, self.evictions, self.resizes, self.rivals:
            yield from part.loose_ends()
        for name, node in self.nodes.items():
            for uuid in node.foreign_mib:
                yield f"stuck: {uuid} has memory held outside any slice"
            for uid in [*node.fences, *node.replaced]:
                pod = self.pods.get(uid)
                if not (pod and (pod.waits or pod.waits_to_grow)):
                    yield f"stuck: {name} has a fence for {uid}, which does not wait"
        for admission in self._admissions:
            yield f"wrong slice: {admission.node} admitted {admission.uid}, which was never bound"

    def flag(self, rule, what):
        self.violations.append(f"{rule}: {what}")

    def _note_changes(self, before, pod, *, gone):
        self.features["holds"] += bool(pod.nominated and not before.nominated and not pod.node)
        self.features["gates lifted"] += before.gated and not pod.gated
        if (before.holds and (gone or not pod.holds)) or (gone and not pod.node):
            self.neighbours.left(before)

    def _count(self, pod, sign):
        load = pod.load(pod.slices) if pod.holds else {}
        if pod.holds and self._is_first_or_last(("holds", pod.booking), sign):
            self.booked.update({key: sign * amount for key, amount in load.items()})
            self.namespaces[pod.namespace] += sign * mib_of(load)
            self.nics[pod.node] += sign * pod.has_nic
        is_charged = pod.stays and self._is_first_or_last(("stays", pod.booking), sign)
        for queue in self.rules.path(pod.queue) if is_charged else ():
            self.queues[queue] += sign * self.rules.charge(load)
            self.queues_in_pool[queue] += sign * self.rules.charge(load, POOL)

    def _is_first_or_last(self, key, sign):
        """A shared claim is counted as its first pod comes, and until its last goes."""
        self._sharers[key] += sign
        if (count := self._sharers[key]) == 0:
            del self._sharers[key]
        return count == (sign > 0)

    def _judge_binding(self, pod):
        self.tally["bound"] += 1
        tries = [sent for sent in self.sent[pod.uid] if sent.node == pod.node]
        self._landed[pod.uid] = tries[-1]
        self.neighbours.judge(pod, tries[0])
        self.reservations.judge(pod)
        self.rivals.judge(pod, tries[0])
        self._judge_domain(pod, tries[0])
        if pod.replaces:
            self.evictions.judge_successor(pod)
        self.features["binds of a Job's pods"] += bool(pod.job)
        self.features["binds of a gang's replacement"] += pod.name.endswith("-again")
        gpus = self.rules.gpus
        for name, ask in pod.asks.items():
            held = pod.slices.get(name, [])
            here = {each.gpu for each in held if gpus[each.gpu].node == pod.node}
            due = {
                ask.slice_on(uuid, gpus[uuid]._replace(mib=gpus[uuid].mib - foreign_mib))
                for uuid in here
                if ask.may_have(gpus[uuid])
                for foreign_mib in self.nodes[pod.node].foreign_since(uuid, tries[0].heard_until)
            }
            if not (len(here) == len(held) == ask.count and due.issuperset(held)):
                self.flag("wrong slice", f"{pod.name}/{name} asked for {ask}, and has {held}")
            if pod.pool and any(gpus[uuid].pool != pod.pool for uuid in here):
                self.flag("wrong slice", f"{pod.name}/{name} is outside its pool")
            self.features["binds to a MIG instance"] += any(gpus[uuid].profile for uuid in here)
        self.features["binds that name a pool"] += bool(pod.pool)
        self.features["binds with a claim"] += bool(pod.claim)
        self.features["binds that join a claim"] += self._sharers["holds", pod.booking] > 1
        if self.nics[pod.node] > NICS:
            self.flag("overbooked", f"with {pod.name}, {pod.node} has too few network cards")
        self.judge_amounts(pod)

    def judge_amounts(self, pod):
        """For a pod that has just been bound, or has grown."""
        self._judge_gpus("overbooked", pod, self.booked)
        for queue in self.rules.path(pod.queue):
            used, limit = self.queues[queue], self.rules.queues[queue].limit
            if limit is not None and used > limit:
                self.flag("over limit", f"{pod.name} takes queue {queue} to {used} of {limit}")
            used, limit = self.queues_in_pool[queue], self.rules.queues[queue].pool_limit
            if limit is not None and used > limit:
                self.flag("over limit", f"{pod.name} takes {queue} to {used} of {limit} in {POOL}")
        used, quota = self.namespaces[pod.namespace], self.rules.quotas_mib.get(pod.namespace)
        if quota is not None and used > quota:
            self.flag("over quota", f"{pod.name} takes {pod.namespace} to {used} MiB of {quota}")

    def _judge_domain(self, pod, sent):
        self.features["binds in a gang that prefers one rack"] += pod.has_a_wish
        if not (key := pod.topology):
            return
        self.features[f"binds in a gang's one {key.partition('/')[2]}"] += 1
        for other in self.gangs[pod.gang].pods.values():
            # The labels of a Node that is missing cannot be known.
            if other.stays and not other.evicted and other.uid != pod.uid:
                is_known = self.nodes[other.node].is_there(self._landed[other.uid].heard_until)
                domains = {self.rules.domain(node, key) for node in (other.node, sent.node)}
                if is_known and len(domains) > 1:
                    self.flag("split gang", f"{pod.name} and {other.name} differ in {key}")

    def _judge_admissions(self):
        """A kubelet can hear of a Binding before we do."""
        while self._admissions and (pod := self.as_bound.get(self._admissions[0].uid)):
            admission = self._admissions.popleft()
            self.tally["admitted"] += 1
            given = admission.slices
            visible = all(
                env["NVIDIA_VISIBLE_DEVICES"] == env["VGPU_GPUS"]
                for env in admission.environments.values()
            )
            if (admission.node, given) != (pod.node, pod.slices) or not visible:
                self.flag("wrong slice", f"{pod.name} has {pod.slices}, but got {given}")
            # A claim is prepared again after a reboot, and its pod may have shrunk by then.
            self._granted.setdefault(pod.uid, pod.load(given))
            uids = self._granted.keys() & {pod.uid, *admission.beside}
            running = {self.as_bound[uid].booking: self._granted[uid] for uid in uids}
            self._judge_gpus("overgranted", pod, sum(running.values(), collections.Counter()))

    def _judge_gpus(self, rule, pod, load):
        for uuid, gpu in self.rules.gpus.items():
            if gpu.node == pod.node and (problem := excess(load, uuid, gpu)):
                self.flag(rule, f"with {pod.name} on {gpu.node}, {uuid} has {problem}")

    def _follow_gang(self, pod, *, gone, left):
        gang = self.gangs[pod.gang]
        gang.pods[pod.uid] = pod
        if gone:
            del gang.pods[pod.uid]
        gang.review(evicted=left and pod.evicted, lost=left and not pod.evicted)
        if not gang.pods:
            del self.gangs[pod.gang]
