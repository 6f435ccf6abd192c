"""A model of Cluster Autoscaler on virtual time. It reads only manifests, and judges by totals.

It has the real one's default waits. Of a pod's rules it knows the node affinity alone.
"""

import collections
import itertools

import msgspec

from tests.autoscaling import kinds
from tests.moves.builders import successor_of
from tests.support import builders
from tests.support.planning import Plan
from vgpu_api import autoscaling, names
from vgpu_api.autoscaling import OFF, Autoscaler
from vgpu_api.k8s import objects, pods, requests, selectors
from vgpu_operator.actions import node_marks, stand_ins

HOSTNAME = "kubernetes.io/hostname"
UNNEEDED_S = 600
CANDIDATE = {"key": "DeletionCandidateOfClusterAutoscaler", "effect": "PreferNoSchedule"}


class Machine:
    """A node that is paid for. Its manifest has only what our marks can change."""

    def __init__(self, name, kind, ready_at, real=None):
        self.name, self.kind, self.ready_at = name, kind, ready_at
        self.real = real or kind
        labels = {HOSTNAME: name, autoscaling.TEMPLATE: kind.name, **dict(kind.labels)}
        self.metadata = {"labels": labels, "annotations": {}, "resourceVersion": "1"}
        self.taints = []
        self.is_up = False
        self.unneeded_since = None

    @property
    def capacity(self):
        amounts = {"cpu": self.kind.cpu, "memory": f"{4 * self.kind.cpu}Gi", "pods": 110}
        return collections.Counter(requests.amounts(amounts | self.kind.template.capacity))

    def has_taint(self, taint):
        return any(each["key"] == taint.key for each in self.taints)

    @property
    def is_upcoming(self):
        return not self.is_up or self.has_taint(autoscaling.STARTING)

    @property
    def kept(self):
        return self.metadata["annotations"].get(autoscaling.KEPT, "")


class Cloud:
    """A leader beside the model. `steered=False` leaves the model to read the pods themselves."""

    def __init__(self, groups=kinds.ALL, *, boot_s=120, steered=True, most=1000, **settings):
        self.groups, self.boot_s, self.most = groups, boot_s, most
        self.autoscaler = settings.pop("autoscaler", Autoscaler.CLUSTER_AUTOSCALER)
        own = kinds.settings(groups, self.autoscaler) if steered else OFF
        self.plan = Plan(autoscaling=own, **settings)
        self.plan.set_server_time(1_800_000_000)
        self.machines, self.came, self.stand_ins = {}, [], {}
        self.really = {}
        """By template, the kind of node that comes in its place."""
        self.evicted, self.stranded = [], []
        """The pods that it evicted, and those of their successors that found no room."""
        self._added_at = -UNNEEDED_S
        self._numbers = itertools.count()
        self._parsed = {}

    def add(self, kind, *, ready=True):
        name = f"n{next(self._numbers)}"
        ready_at = self.plan.now + (0 if ready else self.boot_s)
        self.machines[name] = Machine(name, kind, ready_at, self.really.get(kind.name))
        if not self.plan.planner.autoscaling:
            del self.machines[name].metadata["labels"][autoscaling.TEMPLATE]
        self.publish(self.machines[name])
        if ready:
            self.boot()
            self.review()
        return name

    def run(self, seconds, every_s=30):
        for _ in range(seconds // every_s):
            self.plan.now += every_s
            self.boot()
            self.review()
            self._scale_up()
            self._scale_down()

    def review(self):
        """Does what the leader does, and returns the stand-ins by the name of their pod."""
        self.plan.settle()
        if not self.plan.planner.autoscaling:
            return {}
        outlooks = []
        self.plan.planner.review_scale(outlooks.append)
        self.plan.run()
        [outlook] = outlooks
        if outlook.error:
            raise outlook.error
        self.stand_ins = {each.uid: stand_ins.manifest_of(each) for each in outlook.stand_ins}
        for name, marks in outlook.marks.items():
            self._mark(self.machines[name], marks)
        self.plan.settle()
        return self.stand_ins

    @property
    def waiting(self):
        return [name for name, it in self.plan.manifests.items() if "nodeName" not in it["spec"]]

    def node_of(self, pod):
        return self.plan.manifests[pod]["spec"].get("nodeName")

    def _mark(self, machine, marks):
        body = {"metadata": machine.metadata, "spec": {"taints": machine.taints}}
        if patch := node_marks.patch_for(body, marks, self.autoscaler):
            for part in "labels", "annotations":
                merged = machine.metadata[part] | patch["metadata"].get(part, {})
                machine.metadata[part] = {k: v for k, v in merged.items() if v is not None}
            machine.taints = patch.get("spec", {}).get("taints", machine.taints)
            self.publish(machine)

    def publish(self, machine):
        name, own = machine.name, machine.real
        cards = own.cards(name) if machine.is_up else []
        amounts = {"cpu": str(own.cpu), "memory": f"{4 * own.cpu}Gi", "pods": "110"}
        node = builders.node(name, cards, spec={"taints": machine.taints}, allocatable=amounts)
        node["metadata"] |= machine.metadata | {"creationTimestamp": f"{machine.ready_at:012.0f}"}
        self.plan.handlers.node(msgspec.convert(node, objects.Node))
        if cards:
            self.plan.set_vgpunode(builders.vgpunode(name, cards, pool=own.template.pool))

    def boot(self):
        for machine in self.machines.values():
            if not machine.is_up and machine.ready_at <= self.plan.now:
                machine.is_up = True
                self.publish(machine)

    def _read(self, manifest):
        """Returns what it requests, and a test of a node's labels."""
        key = manifest["metadata"].get("uid") or manifest["metadata"]["name"]
        if key not in self._parsed:
            pod = msgspec.convert(manifest, pods.Pod)
            required = pod.spec.affinity.node_affinity.required
            terms = (
                [t.match_expressions for t in required.node_selector_terms] if required else [()]
            )
            self._parsed[key] = (
                collections.Counter(requests.of_pod(pod)),
                lambda labels: any(selectors.matches(term, labels) for term in terms),
            )
        return self._parsed[key]

    def _bins(self):
        """By node, its labels and what is free. One that is on its way counts as new."""
        bins = {}
        for name, machine in self.machines.items():
            labels = machine.metadata["labels"]
            bins[name] = (
                labels | ({HOSTNAME: "new"} if machine.is_upcoming else {}),
                machine.capacity,
            )
        for manifest in self.plan.manifests.values():
            if node := manifest["spec"].get("nodeName"):
                bins[node][1].subtract(self._read(manifest)[0])
        return bins

    def _put(self, manifest, bins):
        wanted, allows = self._read(manifest)
        for labels, free in bins:
            if all(free[name] >= amount for name, amount in wanted.items()) and allows(labels):
                free.subtract(wanted)
                return True
        return False

    def _scale_up(self):
        asking = list(self.stand_ins.values())
        if not self.plan.planner.autoscaling:
            diagnoses = self.plan.diagnoses
            asking = [
                self.plan.manifests[uid] for uid in self.waiting if diagnoses[uid].lacks_a_node
            ]
        bins = self._bins().values()
        left, options = [each for each in asking if not self._put(each, bins)], []
        for kind in self.groups if left else ():
            new = []
            for manifest in left:
                blank = Machine("new", kind, 0)
                fresh = [(blank.metadata["labels"], blank.capacity)]
                if not self._put(manifest, new) and self._put(manifest, fresh):
                    new += fresh
            if count := min(len(new), self.most - len(self.machines)):
                options.append((count * kind.cpu, count, kind))
        if options:
            _, count, kind = min(options, key=lambda option: option[0])
            self.came.append([kind.name] * count)
            self._added_at = self.plan.now
            for _ in range(count):
                self.add(kind, ready=False)

    def _scale_down(self):
        now, bins, due = self.plan.now, self._bins(), []
        residents = collections.defaultdict(list)
        for manifest in self.plan.manifests.values():
            residents[manifest["spec"].get("nodeName")].append(manifest)
        started = [each for each in self.machines.values() if not each.is_upcoming]
        bins = {each.name: bins[each.name] for each in started}
        for machine in sorted(
            started, key=lambda each: (each.unneeded_since is None, len(residents[each.name]))
        ):
            others = {
                name: (it[0], it[1].copy()) for name, it in bins.items() if name != machine.name
            }
            is_unneeded = self.autoscaler.keeping_annotation not in machine.metadata[
                "annotations"
            ] and all(
                pod["metadata"].get("ownerReferences") and self._put(pod, others.values())
                for pod in residents[machine.name]
            )
            if is_unneeded != (machine.unneeded_since is not None):
                machine.unneeded_since = now if is_unneeded else None
                machine.taints = [t for t in machine.taints if t != CANDIDATE]
                machine.taints += [CANDIDATE] * is_unneeded
                self.publish(machine)
            if is_unneeded:
                bins = others
                if now >= max(machine.unneeded_since, self._added_at) + UNNEEDED_S:
                    due.append(machine.name)
        empty = [name for name in due if not residents[name]]
        for name in empty + [name for name in due if residents[name]][:1]:
            self._remove(name, residents[name])

    def _remove(self, name, residents):
        del self.machines[name]
        self.plan.planner.set_node(name, None)
        self.plan.planner.set_inventory(name, None)
        successors = []
        for pod in residents:
            old = pod["metadata"]["name"]
            self.evicted.append(old)
            self.plan.remove(old)
            successors.append(f"{old}'")
            self.plan.submit(successor_of(pod, successors[-1]))
            self.plan.settle()
        self.stranded += [each for each in successors if not self.node_of(each)]


def requests_of(stand_in):
    return stand_in["spec"]["containers"][0]["resources"]["limits"]


def requirements_of(stand_in):
    """Those of its only term, as {(key, operator): values}."""
    affinity = msgspec.convert(stand_in, pods.Pod).spec.affinity.node_affinity
    [term] = affinity.required.node_selector_terms
    return {(each.key, each.operator): list(each.values) for each in term.match_expressions}


def templates_of(stand_in):
    return sorted(requirements_of(stand_in)[autoscaling.TEMPLATE, "In"])


def whole(name, gpus=1, **fields):
    """As the webhook writes it."""
    return builders.pod(name, gpu=gpus, memory_percent=100, cores=100, **fields)


def in_queue(pod, queue):
    pod["metadata"]["labels"][names.QUEUE] = queue
    return pod
