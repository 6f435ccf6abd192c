"""The real Job controller on the shared API server. The tests play the kubelet's part."""

import contextlib
import json

from tests.support import builders
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.client.events import Subject

JOBS = "/apis/batch/v1/namespaces/default/jobs"
FINALIZER = "batch.kubernetes.io/job-tracking"


@contextlib.asynccontextmanager
async def controller(plane, *others):
    name = "kube-controller-manager"
    plane.processes.start(name, plane.command(name, f"--controllers={','.join(['job', *others])}"))
    try:
        yield
    finally:
        await plane.processes.stop(name, kill=True)


def subject(pod):
    return Subject("Pod", "default", pod["metadata"]["name"], pod["metadata"]["uid"])


def is_tracked(pod):
    metadata = pod["metadata"]
    is_labelled = "vgpu.io/untracked" in metadata["labels"]
    return FINALIZER in metadata.get("finalizers", ()) and not is_labelled


class Jobs:
    """Makes Jobs, and moves their pods through their phases."""

    def __init__(self, cluster):
        self._cluster = cluster

    async def create(self, name, template=None, **spec):
        """By default its pod is on a node at once, and one failure is its end."""
        template = template or builders.pod("", spec={"nodeName": "n"})
        template["spec"]["restartPolicy"] = "Never"
        spec = {"backoffLimit": 0, "template": template} | spec
        await self._cluster.create(JOBS, {"metadata": {"name": name}, "spec": spec})

    async def start(self, name, template=None, **spec):
        """Returns the one pod of a new Job, running."""
        await self.create(name, template, **spec)
        [pod] = await self.active(name)
        ready = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
        return await self._set_status(pod, ready)

    async def active(self, name, count=1, *, bound=True):
        async def check():
            selector = {"labelSelector": f"batch.kubernetes.io/job-name={name}"}
            pods = [
                pod
                for pod in await self._cluster.kube.list(paths.pods("default"), dict, selector)
                if pod["status"]["phase"] in ("Pending", "Running")
                and "deletionTimestamp" not in pod["metadata"]
                and ("nodeName" in pod["spec"]) == bound
            ]
            return len(pods) == count and pods

        return await eventually(check)

    async def finish(self, pod, exit_code):
        state = {"terminated": {"exitCode": exit_code}}
        container = {"name": pod["spec"]["containers"][0]["name"], "state": state}
        phase = "Failed" if exit_code else "Succeeded"
        await self._set_status(pod, {"phase": phase, "containerStatuses": [container]})

    async def status(self, name):
        return (await self._cluster.get(f"{JOBS}/{name}"))["status"]

    async def outcome(self, name):
        """Waits for the Job's end. Returns that, and how many failures it counted."""

        async def check():
            status = await self.status(name)
            ends = {each["type"] for each in status.get("conditions", ())} & {"Complete", "Failed"}
            return ends and (ends.pop(), status.get("failed", 0))

        return await eventually(check)

    async def failures_before_success(self, name):
        """Unlike `outcome`, this does not wait for terminating pods."""

        async def check():
            return (status := await self.status(name)).get("succeeded") and status

        return (await eventually(check)).get("failed", 0)

    async def clear(self):
        await self._cluster.kube.request("DELETE", JOBS, {"propagationPolicy": "Background"})

        async def gone():
            body = {"gracePeriodSeconds": 0}
            await self._cluster.kube.request("DELETE", paths.pods("default"), body)
            return not await self._cluster.kube.list(paths.pods("default"), dict)

        await eventually(gone)

    async def _set_status(self, pod, status):
        path = f"{paths.pod('default', pod['metadata']['name'])}/status"
        return json.loads(await self._cluster.kube.patch(path, {"status": status}))
