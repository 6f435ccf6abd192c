"""The chart's objects on the real API server. No controller acts on them."""

import contextlib
import json

import yaml

from tests.support import chart
from tests.support.cluster import eventually
from vgpu_api.client import paths

NAMESPACE = "gpu-sharing"
_LEFT_OUT = ("Namespace", "Pod", "ResourceQuota", "Mutating", "Validating")
_PROBES = {"labelSelector": "app.kubernetes.io/component=probe"}
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "seccompProfile": {"type": "RuntimeDefault"},
}


class Installation:
    def __init__(self, cluster):
        self.cluster = cluster
        self._applied = {}

    @classmethod
    @contextlib.asynccontextmanager
    async def of(cls, cluster):
        """Its namespace admits only pods of the restricted level."""
        self = cls(cluster)
        await self.add_namespace(NAMESPACE, {"pod-security.kubernetes.io/enforce": "restricted"})
        try:
            await self.upgrade()
            yield self
        finally:
            self._kubectl("delete", self._applied.values(), "--ignore-not-found", "--wait=false")

    async def upgrade(self, *settings):
        text = await chart.render(f"--namespace={NAMESPACE}", *settings, with_tests=True)
        documents = (
            o for o in yaml.safe_load_all(text) if o and not o["kind"].startswith(_LEFT_OUT)
        )
        wanted = {(each["kind"], each["metadata"]["name"]): each for each in documents}
        if dropped := [each for key, each in self._applied.items() if key not in wanted]:
            self._kubectl("delete", dropped)
        self._applied = wanted
        self._kubectl("apply", wanted.values(), "--server-side", "--force-conflicts")

    async def add_namespace(self, name, labels=None):
        body = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": name, "labels": labels},
        }
        await self.cluster.kube.apply(f"{paths.NAMESPACES}/{name}", body, "test")

    async def add_pod(self, key, labels, address, **spec):
        """One that runs."""
        namespace, name = key.split("/")
        container = {"name": "main", "image": "app", "securityContext": RESTRICTED}
        body = {
            "metadata": {"name": name, "labels": labels},
            "spec": {"containers": [container], **spec},
        }
        await self.cluster.create(paths.pods(namespace), body)
        status = {"status": {"phase": "Running", "podIP": address}}
        await self.cluster.kube.patch(f"{paths.pod(namespace, name)}/status", status)

    async def add_agent(self, node, address="127.0.0.1"):
        labels = {"app.kubernetes.io/name": "vgpu", "app.kubernetes.io/component": "agent"}
        await self.add_pod(f"{NAMESPACE}/agent-{node}", labels, address, nodeName=node)

    async def probes(self):
        """Their pods, but for those that only wait for a kubelet to confirm their deletion."""
        pods = await self.cluster.kube.list(paths.pods(NAMESPACE), dict, _PROBES)
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    async def bound_probe(self, node="n"):
        async def check():
            return [pod for pod in await self.probes() if pod["spec"].get("nodeName") == node]

        return (await eventually(check))[0]

    async def set_status(self, pod, **status):
        path = paths.pod(NAMESPACE, pod["metadata"]["name"])
        await self.cluster.kube.patch(f"{path}/status", {"status": status})

    async def finish(self, pod, report):
        await self.set_status(pod, **ended(0, "Completed", report))

    async def doctor(self, *arguments, **options):
        """The exit code and the findings."""
        code, output = await self.cluster.vgpu("doctor", "-o", "json", *arguments, **options)
        found = json.loads(output)["findings"]
        assert all(each["fix"] for each in found if each["level"] != "ok")
        return code, found

    def _kubectl(self, verb, objects, *flags):
        self.cluster.plane.kubectl(verb, "-f-", *flags, stdin=yaml.dump_all(objects))


def in_state(phase, **state):
    """A status, as the kubelet writes it."""
    container = {"name": "probe", "image": "vgpu", "imageID": "", "ready": False, "restartCount": 0}
    return {"phase": phase, "containerStatuses": [container | {"state": state}]}


def ended(code, reason, message):
    terminated = {"exitCode": code, "reason": reason, "message": message}
    return in_state("Failed" if code else "Succeeded", terminated=terminated)


def words(found, level):
    """The messages and fixes of the findings at this level."""
    return " ".join(f"{each['message']} {each['fix']}" for each in found if each["level"] == level)
