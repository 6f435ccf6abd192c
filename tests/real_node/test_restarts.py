"""Two pods a second, while the agent restarts under a kubelet that reports only every 10 s.

VGPU_TEST_RESTARTS=10 makes it that many restarts and then a `helm upgrade`, and adds a fault.
"""

import asyncio
import collections
import itertools
import os

import pytest

from tests.real_node import workloads
from tests.real_node.kubernetes import NODE
from tests.real_node.rig import SIMULATED
from vgpu_api.client import paths

pytestmark = [pytest.mark.root, pytest.mark.timeout(1800)]

RESTARTS = int(os.environ.get("VGPU_TEST_RESTARTS", 0))
MOST_UNDECIDED = 60  # The stream pauses there, so that a busy machine can catch up.
GATE = "/var/lib/gate"


@pytest.fixture(scope="module", autouse=True)
async def default_reports(installed):
    await installed.restart("kubelet", quick_reports=False)
    yield
    await installed.restart("kubelet")


class Stream:
    """Two pods a second, each of which is deleted once its outcome is known.

    A small machine cannot start that many containers. So one pod in eight runs to its end, and the
    others are admitted in the same way, but then wait for a volume.
    """

    def __init__(self, rig):
        self.outcomes = {}
        self._rig = rig
        self._submissions = []

    async def submit(self):
        for number in itertools.count():
            body = workloads.pod(f"p{number}", workloads.container(ends=True, memory=1000))
            body["spec"]["restartPolicy"] = "Never"
            if number % 8:
                absent = {"name": "absent", "hostPath": {"path": "/absent", "type": "Directory"}}
                body["spec"]["volumes"] = [absent]
                body["spec"]["containers"][0]["volumeMounts"] = [
                    {"name": "absent", "mountPath": "/a"}
                ]
            while number - len(self.outcomes) >= MOST_UNDECIDED:
                await asyncio.sleep(0.5)
            self._submissions.append(asyncio.create_task(self._rig.submit_patiently(body)))
            await asyncio.sleep(0.5)

    async def collect(self):
        while True:
            decided = []
            for pod in await self._rig.kube.list(paths.pods("default"), dict):
                name, status = pod["metadata"]["name"], pod["status"]
                if status["phase"] in ("Succeeded", "Failed"):
                    self.outcomes[name] = status.get("message", status["phase"])
                elif "startTime" in status and "volumes" in pod["spec"]:
                    self.outcomes[name] = "Admitted"
                if name in self.outcomes:
                    decided.append(name)
            await asyncio.gather(*map(self._rig.delete_pod, decided))
            await asyncio.sleep(0.5)

    async def until_flowing(self):
        """Returns when a pod that is made from now on has its outcome."""
        first = len(self._submissions)

        async def has_outcome():
            return any(int(name[1:]) >= first for name in self.outcomes)

        await self._rig.until(has_outcome, "the outcome of a new pod")

    async def until_all_known(self):
        async def all_known():
            return len(self.outcomes) == len(self._submissions)

        await asyncio.gather(*self._submissions)
        await self._rig.until(all_known, "all outcomes")


async def test_no_pod_fails_while_the_agent_restarts(rig):
    stream = Stream(rig)
    async with asyncio.TaskGroup() as group:
        submitting, collecting = map(group.create_task, (stream.submit(), stream.collect()))
        await stream.until_flowing()
        for _ in range(RESTARTS or 1):
            await rig.restart("agent")
            await stream.until_flowing()
        if RESTARTS:
            await rig.upgrade(SIMULATED, "--set=logFormat=json")
            await stream.until_flowing()
        submitting.cancel()
        await stream.until_all_known()
        collecting.cancel()
    outcomes = collections.Counter(stream.outcomes.values())
    print("outcomes:", outcomes)
    assert outcomes.keys() == {"Admitted", "Succeeded"}


@pytest.mark.skipif(not RESTARTS, reason="set VGPU_TEST_RESTARTS")
async def test_a_start_that_is_refused_is_tried_again_and_costs_no_restart(rig):
    """An init container holds the pod between its admission and the start on its GPU."""
    gate = workloads.container("gate") | {
        "command": ["sh", "-c", "until [ -e /gate/open ]; do sleep 1; done"],
        "volumeMounts": [{"name": "gate", "mountPath": "/gate"}],
    }
    body = workloads.pod("p", init=[gate], memory=1000)
    volume = {"name": "gate", "hostPath": {"path": GATE, "type": "DirectoryOrCreate"}}
    body["spec"] |= {"restartPolicy": "Never", "volumes": [volume]}
    await rig.submit_patiently(body)

    async def is_held():
        return "running" in str((await rig.pod("p"))["status"].get("initContainerStatuses"))

    await rig.until(is_held, "the init container")
    rig.simulate(xids=[48])
    await rig.vgpunode_when(NODE, lambda status: all(gpu["fault"] for gpu in status["gpus"]))
    rig.sandbox.path(f"{GATE}/open").touch()
    await rig.pod_when("p", lambda pod: "is out of service" in str(pod["status"]))

    async def is_cleared():  # The faults come back until the agent has polled the reset.
        return "No fault to clear" in (await rig.vgpu("clear-fault", NODE))[1]

    rig.simulate(reset=True)
    await rig.until(is_cleared, "the faults to end")
    [main] = (await rig.running("p"))["status"]["containerStatuses"]
    assert main["restartCount"] == 0
