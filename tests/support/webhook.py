"""The chart's webhooks, with the real API server calling an operator outside the cluster."""

import contextlib

from tests.support import chart
from tests.support.builders import pod
from tests.support.cluster import eventually
from vgpu_api.client import paths
from vgpu_api.client.failures import KubeError
from vgpu_cli.local.processes import free_port

CONFIGURATIONS = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"
SECRET = "/api/v1/namespaces/default/secrets/vgpu-webhook"
PLAIN = {"schedulerName": None}


async def dry_run(cluster, manifest):
    """Returns the pod as it would be stored, or why it is refused."""
    try:
        return await cluster.create(
            f"{paths.pods(manifest['metadata']['namespace'])}?dryRun=All", manifest
        )
    except KubeError as error:
        return str(error)


async def until_webhook(cluster, test):
    async def check():
        return test(await dry_run(cluster, pod("probe", gpu=1, spec=PLAIN)))

    await eventually(check)


@contextlib.asynccontextmanager
async def namespace_labels(cluster):
    """Yields a function that sets our labels on the default namespace, and takes them off after."""

    async def label(**values):
        labels = {f"vgpu.io/{key}": values.get(key) for key in ("adopt", "queue")}
        await cluster.kube.patch(f"{paths.NAMESPACES}/default", {"metadata": {"labels": labels}})

    yield label
    await label()


def mutates(result):
    return isinstance(result, dict) and result["spec"]["schedulerName"] == "vgpu"


@contextlib.asynccontextmanager
async def starter(cluster):
    port = free_port()

    async def start(*flags, values=()):
        configuration = await chart.webhooks_at(port, *values)
        for webhook in configuration["webhooks"]:
            webhook["timeoutSeconds"] = 10  # A busy machine must not look like an outage.
        await cluster.kube.apply(f"{CONFIGURATIONS}/vgpu-webhook", configuration, "test")
        operator = await cluster.start_operator(f"--webhook-port={port}", *flags)
        await until_webhook(cluster, mutates)
        return operator

    yield start
    cluster.processes.kill_all()
    await cluster.delete(f"{CONFIGURATIONS}/vgpu-webhook")
    await cluster.delete(SECRET)
    await until_webhook(cluster, lambda result: isinstance(result, dict))
