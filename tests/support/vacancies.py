"""Frees one place on a node again and again, while pods of both schedulers wait for it."""

import collections
import itertools

from tests.support.cluster import eventually
from vgpu_api import names
from vgpu_api.client import paths

OURS, THEIRS = names.SCHEDULER, names.DEFAULT_SCHEDULER
_WAITING_OF_EACH = 2


def start_kube_scheduler(cluster):
    """With its default settings."""
    cluster.processes.start(THEIRS, cluster.plane.command("kube-scheduler"))


class Vacancies:
    """`manifest(name, scheduler)` gives a pod of which the node has room for only one."""

    def __init__(self, cluster, manifest):
        self.winners = collections.Counter()
        self._cluster = cluster
        self._manifest = manifest
        self._serials = itertools.count()

    async def run(self, count, *ways):
        """Each of `ways` ends a pod, by its name. They take turns."""
        if not (await self._pods())[0]:
            await self._submit(OURS)
        resident = await self._resident()
        for way in itertools.islice(itertools.cycle(ways), count):
            await self.queue_up()
            await way(name := resident["metadata"]["name"])
            resident = await self._resident(after=name)
            self.winners[resident["spec"]["schedulerName"]] += 1
        await self.queue_up()
        # A Binding that was refused, or is late, could still land until its pod is unschedulable.
        await self._until_waiting(lambda condition: condition.get("reason") == "Unschedulable")

    async def queue_up(self):
        _, waiting = await self._pods()
        counts = collections.Counter(pod["spec"]["schedulerName"] for pod in waiting)
        for scheduler in OURS, THEIRS:
            for _ in range(_WAITING_OF_EACH - counts[scheduler]):
                await self._submit(scheduler)
        await self._until_waiting(lambda condition: condition["type"] == "PodScheduled")

    async def _submit(self, scheduler):
        await self._cluster.submit(self._manifest(f"{scheduler}-{next(self._serials)}", scheduler))

    async def _until_waiting(self, test):
        async def check():
            _, waiting = await self._pods()
            return all(any(map(test, pod["status"].get("conditions", ()))) for pod in waiting)

        await eventually(check)

    async def _resident(self, after=None):
        async def check():
            bound, _ = await self._pods()
            return next((pod for pod in bound if pod["metadata"]["name"] != after), None)

        return await eventually(check, within=120)

    async def _pods(self):
        """Returns the bound pods and the waiting ones. Every look checks for a double booking."""
        pods = await self._cluster.kube.list(paths.pods("default"), dict)
        assert not [pod["status"] for pod in pods if pod["status"].get("reason")]
        pods = [pod for pod in pods if pod["status"]["phase"] not in ("Succeeded", "Failed")]
        bound = [pod for pod in pods if "nodeName" in pod["spec"]]
        assert len(bound) <= 1, [pod["metadata"]["name"] for pod in bound]
        return bound, [pod for pod in pods if "nodeName" not in pod["spec"]]
