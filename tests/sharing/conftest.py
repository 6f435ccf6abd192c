import asyncio
import functools

import pytest

from tests.sharing.builders import with_priority_class
from tests.support import planning
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError


class Team:
    """The real cluster, with queues and priorities."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.evicted = []
        self._reaper = None

    async def add_queue(self, name, **spec):
        body = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": name}}
        await self.cluster.create(paths.VGPUQUEUES, body | {"spec": spec})

    async def submit(self, *manifests):
        for manifest in manifests:
            if value := manifest["spec"]["priority"]:
                name = f"priority-{value}"
                kind = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass"}
                body = kind | {"metadata": {"name": name}, "value": value}
                await self.cluster.kube.apply(
                    f"/apis/scheduling.k8s.io/v1/priorityclasses/{name}", body, "test"
                )
            await eventually(functools.partial(self._try_to_submit, with_priority_class(manifest)))

    async def _try_to_submit(self, manifest):
        try:
            return await self.cluster.submit(manifest)
        except KubeError as error:
            if "no PriorityClass" not in str(
                error
            ):  # Admission learns of a new one a moment later.
                raise

    async def terminating(self):
        pods = await self.cluster.pods()
        return sorted(
            pod["metadata"]["name"] for pod in pods if "deletionTimestamp" in pod["metadata"]
        )

    def play_kubelet(self):
        """From now on, evicted pods go."""

        async def reap():
            while True:
                for name in await self.terminating():
                    self.evicted.append(name)
                    await self.cluster.delete_pod(name)
                await asyncio.sleep(0.05)

        self._reaper = asyncio.create_task(reap())

    def stop(self):
        if self._reaper:
            self._reaper.cancel()


@pytest.fixture
async def team(cluster):
    team = Team(cluster)
    yield team
    team.stop()


@pytest.fixture(autouse=True)
def _stop_reading_owners():
    yield
    planning.stop_reading_owners()
