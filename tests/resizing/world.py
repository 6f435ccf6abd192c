"""A leader and one node's agent on virtual time, with containers that allocate under their caps.

The agent's parts are real, down to the shared region. A few lines here play HAMi-core and NVML.
"""

import itertools
import os
import struct
from types import SimpleNamespace

from tests.support import builders
from tests.support.builders import MIB
from tests.support.planning import Plan, as_pod
from vgpu_agent.enforcement.enforcer import Enforcer
from vgpu_agent.enforcement.shared_region import Layout
from vgpu_agent.gpus.cards import Process, Reading
from vgpu_agent.gpus.sensor import Survey
from vgpu_agent.host import Host
from vgpu_agent.node.profile import Profile
from vgpu_agent.resizing import Resizer
from vgpu_agent.slices import checks
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, own_loads
from vgpu_agent.slices.size_files import SizeFiles
from vgpu_api import names, slices
from vgpu_cli.local.kubelet import container_id


def sizes_of(plan, name, container="main"):
    """What the pod's annotation gives the container."""
    return [each.memory_mib for each in slices.of_pod(as_pod(plan.manifests[name]))[container]]


class Container:
    """One process, which has the same amount of each of its GPUs."""

    def __init__(self, grant, pid, state_dir):
        self.pid, self.gpus, self.used_mib = pid, [each.gpu for each in grant.slices], 0
        self.region = state_dir / f"containers/{grant.uid}/{grant.name}.region"
        self._size_file = state_dir / f"sizes/{grant.uid}/{grant.name}/memory_mib"
        self._has_library = bool(grant.library)

    @property
    def told(self):
        return [int(mib) for mib in self._size_file.read_text().split(",")]

    @property
    def caps(self):
        with self.region.open("rb") as file:
            raw = os.pread(file.fileno(), 8 * len(self.gpus), Layout.limit.offset)
        return [limit // MIB for (limit,) in struct.iter_unpack("Q", raw)]

    def use(self, mib):
        """Returns whether its cap allows that much."""
        if self._has_library:
            if mib > min(self.caps):
                return False
            with self.region.open("r+b") as file:
                os.pwrite(file.fileno(), struct.pack("i", 1), Layout.proc_num.offset)
                for gpu in range(len(self.gpus)):
                    at = Layout.procs.offset + 8 + 64 * gpu + 32
                    os.pwrite(file.fileno(), struct.pack("Q", mib * MIB), at)
        self.used_mib = mib
        return True


class World:
    """The node is `n`. The agent sees the cluster, and is heard, only when a method says so."""

    def __init__(self, folder, *sizes_mib, library="libvgpu.so"):
        self.plan, self.containers, self.library = Plan(), {}, library
        self.cards = builders.gpus("n", *sizes_mib)
        self.sizes_mib = {card["uuid"]: card["memoryMiB"] for card in self.cards}
        self.state_dir, self.host = folder / "state", Host(folder, proc=folder / "proc")
        self.state_dir.mkdir(parents=True)
        self.pods, self.events = {}, []
        self.readings = self.true_readings
        self._pids = itertools.count(1)
        self.restart_agent()
        self.publish()

    def restart_agent(self):
        self.checkpoint = Checkpoint(self.state_dir / "grants.json")
        self._node = SimpleNamespace(live_pods=[], profile=Profile(evict_after_seconds=0))
        events = SimpleNamespace(record_rarely=self.events.append)
        self.enforcer = Enforcer(
            self._node,
            self.checkpoint,
            None,
            events,
            host=self.host,
            state_dir=self.state_dir,
            preloads=False,
        )
        self._size_files = SizeFiles(self.state_dir, are_mounted=True)
        self.resizer = Resizer(self.checkpoint, self.enforcer, self._size_files)
        self._listed = None
        self.watch()

    def watch(self):
        """The agent catches up with the pods, and the kubelet has it admit the new ones."""
        self.pods = {}
        for name, manifest in self.plan.manifests.items():
            if manifest["spec"].get("nodeName") == "n":
                statuses = [
                    {"name": each["name"], "containerID": f"x://{container_id(name, each['name'])}"}
                    for each in manifest["spec"]["containers"]
                ]
                status = manifest["status"] | {"containerStatuses": statuses}
                self.pods[name] = as_pod(manifest | {"status": status})
        self._node.live_pods = list(self.pods.values())
        self.checkpoint.keep_only(self.pods)
        self.containers = {key: it for key, it in self.containers.items() if key[0] in self.pods}
        for name, pod in self.pods.items():
            for container, held in slices.of_pod(pod).items():
                if (name, container) not in self.containers:
                    self._admit(pod, container, held)
        self._reconcile()

    def restart(self, name, container="main"):
        grant, pid = self.checkpoint.of(name, container), next(self._pids)
        self._size_files.write(grant)
        self.enforcer.before_start([grant])
        (proc := self.host.proc / str(pid)).mkdir(parents=True)
        (proc / "cgroup").write_text(f"0::/kubepods/{container_id(name, container)}\n")
        self.containers[name, container] = started = Container(grant, pid, self.state_dir)
        return started

    def true_readings(self):
        using = [each for each in self.containers.values() if each.used_mib]
        return {
            gpu: Reading(
                processes=tuple(Process(c.pid, c.used_mib) for c in using if gpu in c.gpus)
            )
            for gpu in self.sizes_mib
        }

    def poll(self):
        readings = self.readings()
        self.enforcer.measure(Survey(readings=readings), self.sizes_mib)
        self.resizer.observe(self.pods, readings, has_spare=self._listed == self.resizer.spare)
        self._reconcile()

    def publish(self):
        self._listed = spare = self.resizer.spare
        totals = {
            names.MEMORY: sum(self.sizes_mib.values()) * MIB + spare[names.MEMORY],
            names.MEMORY_PERCENT: 100 * len(self.cards) + spare[names.MEMORY_PERCENT],
        }
        self.plan.add_node("n", cards=self.cards, allocatable=totals)
        self.plan.planner.set_resize_reports("n", self.resizer.reports)

    def settle(self, rounds=6):
        for _ in range(rounds):
            self.plan.run()
            self.watch()
            self.publish()
            self.poll()
        self.plan.run()

    def start(self, manifest):
        """Returns the pod's last container."""
        assert self.plan.place(manifest)
        self.watch()
        return self.containers[
            manifest["metadata"]["name"], manifest["spec"]["containers"][-1]["name"]
        ]

    def resize(self, name, sizes):
        """Returns the answer that it comes to."""
        self.plan.resize(name, sizes)
        self.settle()
        return self.plan.answers[name]

    def _admit(self, pod, container, held):
        """It raises InvalidError where the agent would refuse the pod."""
        uid, granted = pod.metadata.uid, self.checkpoint.by_pod
        others = [each for each in self.pods.values() if each.metadata.uid in granted]
        wanted = {uid: own_loads(pod, slices.of_pod(pod))}
        checks.check_room(wanted, self.checkpoint.holdings(others), self.sizes_mib)
        self.checkpoint.add(
            Grant(
                uid=uid,
                holder=pod.key,
                name=container,
                slots=frozenset(),
                slices=held,
                library=self.library,
                is_seeded=bool(self.library),
            )
        )
        self.restart(uid, container)

    def _reconcile(self):
        self.resizer.reconcile(list(self.pods.values()), self.sizes_mib)
