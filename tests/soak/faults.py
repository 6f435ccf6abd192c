"""The faults. Each puts right what it broke, and counts only once it is known to have bitten."""

import asyncio
import collections
import contextlib
import itertools
import math
import random
import signal
import time

from tests.soak.nodes import REBOOTED, STOPPED
from tests.soak.rig import PATIENCE_S
from tests.soak.workload import create_queue, unless_gone
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.process import tasks

_HOUR_S = 3600
_SPREAD_S = 5
_DEPOSALS = "leader killed", "leader frozen"
_KUBELET_DOWN = "a kubelet's restart"


class Faults:
    """Strikes a running cluster, and counts what it has done."""

    def __init__(self, rig, seed):
        self.done = collections.Counter()
        self._rig = rig
        self._seed = seed
        self._locks = collections.defaultdict(asyncio.Lock)
        self._skews = itertools.cycle([-_HOUR_S, _HOUR_S])
        # Nothing is bound during the first two, so they are the rarest.
        self._weights = {
            self._depose_leader: 6,
            self._restart_api_server: 2,
            self._cut_watches: 16,
            self._lose_replies: 16,
            self._return_429s: 14,
            self._restart_agent: 8,
            self._kill_agent: 7,
            self._reboot: 5,
            self._restart_kubelet: 9,
            self._fire_xid: 11,
            self._recreate_node: 7,
            self._skew_clock: 4,
            self._lose_queue: 6,
        }

    async def inject(self, count, progress):
        """Spreads them over the run, whose `progress` goes from 0 to 1. They may overlap."""
        dice = random.Random(f"faults {self._seed}")
        kinds = [self._depose_leader, *self._weights][:count]  # Each at least once.
        kinds += dice.choices(list(self._weights), self._weights.values(), k=count - len(kinds))
        dice.shuffle(kinds)
        async with asyncio.TaskGroup() as group:
            for at, kind in enumerate(kinds):
                while progress() < at / count:
                    await asyncio.sleep(0.1)
                group.create_task(self._strike(kind, random.Random(dice.random())))
        # Whether a leader is frozen or killed depends on who leads, which an outage can change.
        while count > len(self._weights) and not all(map(self.done.get, _DEPOSALS)):
            await self._strike(self._depose_leader, dice)

    async def _strike(self, kind, dice):
        await asyncio.sleep(dice.uniform(0, _SPREAD_S))
        name = await kind(dice)
        self.done[name] += 1

    async def _depose_leader(self, dice):
        """Amid a Binding, which the network then delivers when a successor is already at work."""
        rig = self._rig
        async with self._locks["leader"]:
            at = rig.operators.index(leader := await rig.leader())
            spared = leader in rig.veterans
            with rig.links[at].stalling_binds() as caught:
                await tasks.wait_for(caught, 3)
                if spared:
                    leader.process.send_signal(signal.SIGSTOP)
                else:
                    await leader.stop(kill=True)
                await _until(lambda: rig.leads(rig.operators[1 - at]))
                await asyncio.sleep(dice.uniform(0, 2))
            if spared:
                leader.process.send_signal(signal.SIGCONT)
            else:
                await leader.start()
        return _DEPOSALS[spared]

    async def _restart_api_server(self, dice):
        plane, failures = self._rig.plane, self._rig.auditor.failures
        async with self._locks["api server"]:
            failures.api_down_until = math.inf
            await plane.processes.stop("kube-apiserver", kill=True)
            await plane.start_api_server()
            failures.api_down_until = time.monotonic()
        return "API server restarted"

    async def _cut_watches(self, dice):
        """Those that come back at once resume. The others find that their history has expired."""
        link = dice.choice(self._rig.links)
        async with self._locks[link]:
            link.cut_watches()
            await asyncio.sleep(dice.choice([0, 0.5, 2]))
            link.expire_watches()
        return "watches cut"

    async def _lose_replies(self, dice):
        links = self._rig.links
        enough = sum(link.replies_lost for link in links) + dice.randint(1, 5)
        with links[0].losing_replies(), links[1].losing_replies():
            await _until(lambda: sum(link.replies_lost for link in links) >= enough)
        return "replies to binds lost"

    async def _return_429s(self, dice):
        links = self._rig.links
        before = sum(link.turned_away for link in links)
        with links[0].busy(), links[1].busy(), links[2].busy():
            await asyncio.sleep(dice.uniform(0.2, 2))
            await _until(lambda: sum(link.turned_away for link in links) > before)
        return "429s"

    async def _lose_queue(self, dice):
        """As under `kubectl replace --force`. Some stay away for longer than their pods' cover."""
        rig, name = self._rig, dice.choice(["org", "research", "serving", "batch"])

        async def is_missed():
            return await (await rig.leader()).metric("vgpu_queue_used_gpus", queue=name) is None

        # A leader that had never seen the queue could not count its pods against its parent.
        async with self._locks["leader"]:
            await rig.kube.request("DELETE", f"{paths.VGPUQUEUES}/{name}")
            await _until(is_missed)
            await asyncio.sleep(dice.choice([0, 0, 1, 4]))
            await create_queue(rig.kube, name, rig.queues[name])
        return "queue missing"

    async def _restart_agent(self, dice):
        node = dice.choice(self._rig.nodes[2:])
        async with node.lock, self._outage(node, STOPPED):
            await node.stop_agent()
            await node.agent.start()
        return "agent restarted"

    async def _kill_agent(self, dice):
        """One that has crashed before is restarted only after a back-off."""
        node = dice.choice(self._rig.nodes[2:])
        async with node.lock, self._outage(node, "an agent's crash"):
            await node.agent.stop(kill=True)
            await asyncio.sleep(dice.choice([0, 0, 10]))
            await node.agent.start()
        return "agent killed"

    async def _reboot(self, dice):
        """The kubelet comes back first, and admits the node's pods before the agent can run."""
        node = dice.choice(self._rig.nodes[2:])
        async with node.lock, self._outage(node, REBOOTED):
            await node.stop_kubelet()
            await node.agent.stop(kill=True)
            await asyncio.sleep(dice.uniform(0, 2))
            node.boot()
            node.start_kubelet()
            await _until(lambda: node.kubelet.has_admitted_the_agent)
            await asyncio.sleep(dice.uniform(0, 4))
            await node.agent.start()
        return "node rebooted"

    async def _skew_clock(self, dice):
        """The clock stays wrong for the rest of the run."""
        node, seconds = dice.choice(self._rig.nodes[2:]), next(self._skews)
        async with node.lock, self._outage(node, STOPPED):
            await node.stop_agent()
            node.skew_clock(seconds)
            await node.agent.start()
            assert abs(node.skew_s - seconds) < PATIENCE_S, node.skew_s
        return "clock an hour out"

    async def _restart_kubelet(self, dice):
        node = dice.choice(self._rig.nodes)
        async with node.lock, self._outage(node, _KUBELET_DOWN):
            await node.stop_kubelet()
            await asyncio.sleep(dice.uniform(0, 4))
            node.start_kubelet()
        return "kubelet restarted"

    async def _fire_xid(self, dice):
        node = dice.choice(self._rig.nodes)
        index = dice.randrange(len(node.models))

        async def health_is(wanted):
            gpus = await self._rig.gpus_of(node)
            return {gpu["healthy"] for gpu in gpus if gpu["index"] == index} == {wanted}

        async with node.lock:
            node.simulate(index, xids=[dice.choice([48, 79, 119])])
            await _until(lambda: health_is(False))
            await asyncio.sleep(dice.uniform(0, 2))
            node.simulate(index, reset=True)
            await _until(lambda: health_is(True))
        return "XID"

    async def _recreate_node(self, dice):
        """The garbage collectors may or may not get to its VGPUNode and its pods in between."""
        rig, node = self._rig, dice.choice(self._rig.nodes)
        async with node.lock:
            doomed = [f"{paths.NODES}/{node.name}"]
            if dice.random() < 0.7:
                doomed.append(f"{paths.VGPUNODES}/{node.name}")
            if dice.random() < 0.5:
                pods = (pod for pod in rig.auditor.pods.values() if pod.node == node.name)
                doomed += [paths.pod(pod.namespace, pod.name) for pod in pods]
            for path in doomed:
                with unless_gone():
                    await rig.kube.request("DELETE", path, {"gracePeriodSeconds": 0})
            await asyncio.sleep(dice.uniform(0, 2))
            async with self._outage(node, _KUBELET_DOWN):
                await node.stop_kubelet()
                await rig.kube.post(paths.NODES, node.manifest)
                node.start_kubelet()
        return "node recreated"

    @contextlib.asynccontextmanager
    async def _outage(self, node, cause):
        """Tells the auditor. It ends once the kubelet has the agent's devices again."""
        outage = self._rig.auditor.nodes[node.name].outage_begins(cause)
        yield
        await _until(lambda: any(node.kubelet.devices.devices.values()))
        outage.became_evident()


async def _until(check):
    await eventually(check, within=PATIENCE_S, every_s=0.3)
