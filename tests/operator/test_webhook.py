"""The shipped webhook configuration, with the real API server calling the real operator."""

import base64

from tests.support import chart
from tests.support.builders import container, pod
from tests.support.cluster import eventually
from tests.support.webhook import CONFIGURATIONS, PLAIN, SECRET, dry_run, mutates, until_webhook
from vgpu_api.client import paths
from vgpu_cli.local.processes import free_port


async def test_a_bare_request_becomes_a_bound_pod(cluster, start_webhook):
    await cluster.add_node("n", 10_000)
    operator = await start_webhook()
    copied = {"vgpu.io/slices": "{}"}
    containers = container(gpu=None, memory=1000), container("helper")
    [created] = await cluster.submit(pod("p", *containers, annotations=copied, spec=PLAIN))
    main, helper = created["spec"]["containers"]
    assert "annotations" not in created["metadata"]
    assert main["resources"]["limits"] == {"vgpu.io/gpu": "1", "vgpu.io/memory": "1000Mi"}
    assert helper["env"] == [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}]
    await cluster.bound("p")

    debug = {"spec": {"ephemeralContainers": [{"name": "debug", "image": "cuda"}]}}
    await cluster.kube.patch(f"{paths.pod('default', 'p')}/ephemeralcontainers", debug)
    assert (await cluster.pod("p"))["spec"]["ephemeralContainers"][0]["env"] == helper["env"]
    assert "4096 means bytes; write 4096Mi" in await dry_run(cluster, pod("bad", memory="4096"))
    assert "ERROR" not in operator.log  # A refusal is the author's mistake, and not ours.


async def test_beside_the_gpu_operator_a_slice_pod_names_a_resource_that_it_evicts_by(
    cluster, start_webhook
):
    await cluster.add_node("n", 10_000)
    await start_webhook("--gpu-operator", values=["adopt=everywhere"])
    theirs = pod("hami", container() | {"resources": {"limits": {"nvidia.com/gpumem": "1000"}}})
    only_at_first = pod("init", container(), init=[container("first", memory=1000)])
    await cluster.submit(theirs, only_at_first)
    for name in "hami", "init":
        bound = await cluster.bound(name)
        assert bound["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu.sliced"] == "0"
        copy = pod(
            "copy", *bound["spec"]["containers"], init=bound["spec"].get("initContainers", ())
        )
        assert (await dry_run(cluster, copy))["spec"]["containers"] == bound["spec"]["containers"]
    assert "nvidia.com/gpu" not in str(
        await dry_run(cluster, pod("plain", labels={"vgpu.io/gang": "g"}))
    )


async def test_a_whole_card_looks_full_to_an_autoscaler(cluster, start_webhook):
    await cluster.add_node("n", 10_000)
    await start_webhook()
    await cluster.submit(pod("first", gpu=1, spec=PLAIN))
    requests = (await cluster.bound("first"))["spec"]["containers"][0]["resources"]["requests"]
    allocatable = (await cluster.get(f"{paths.NODES}/n"))["status"]["allocatable"]
    for resource in "vgpu.io/cores", "vgpu.io/memory-percent":
        assert requests[resource] == allocatable[resource] == "100"
    await cluster.submit(pod("second", gpu=1, spec=PLAIN))
    await cluster.waiting("second")


async def test_an_outage_refuses_slice_pods_and_touches_no_others(cluster, start_webhook):
    await (await start_webhook()).stop(kill=True)
    assert "pods.vgpu.io" in await dry_run(cluster, pod("slice", gpu=1, spec=PLAIN))
    assert isinstance(await dry_run(cluster, pod("plain", cpu=1, spec=PLAIN)), dict)
    await cluster.kube.apply(
        f"{paths.NAMESPACES}/{chart.NAMESPACE}", *chart.plain_objects("Namespace"), "test"
    )
    own = pod("own", gpu=1)
    own["metadata"]["namespace"] = chart.NAMESPACE
    assert isinstance(await dry_run(cluster, own), dict)


async def test_no_call_fails_while_two_replicas_renew_the_certificate(cluster, start_webhook):
    await start_webhook("--certificate-seconds=3")
    await cluster.start_operator(f"--webhook-port={free_port()}", "--certificate-seconds=3")
    certificates = set()
    while len(certificates) < 4:
        assert mutates(result := await dry_run(cluster, pod("p", gpu=1, spec=PLAIN))), result
        certificates.add((await cluster.get(SECRET))["data"]["tls.crt"])


async def test_a_wiped_bundle_and_a_damaged_secret_are_repaired(cluster, start_webhook):
    await start_webhook()
    wipe = [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]
    await cluster.kube.patch(f"{CONFIGURATIONS}/vgpu-webhook", wipe, "json")
    await cluster.kube.patch(SECRET, {"data": {"tls.key": "AAAA", "next.crt": "AAAA"}})

    async def repaired():
        data = (await cluster.get(SECRET))["data"]
        client = (await cluster.get(f"{CONFIGURATIONS}/vgpu-webhook"))["webhooks"][0][
            "clientConfig"
        ]
        trusted = base64.b64decode(client.get("caBundle", ""))
        return data["tls.key"] != "AAAA" and base64.b64decode(data["tls.crt"]) in trusted

    await eventually(repaired)
    await until_webhook(cluster, mutates)


async def test_a_queue_that_is_closed_to_the_namespace_is_refused(cluster, start_webhook):
    queue = {"apiVersion": "vgpu.io/v1alpha1", "kind": "VGPUQueue", "metadata": {"name": "q"}}
    await cluster.create(paths.VGPUQUEUES, queue | {"spec": {"namespaces": ["theirs"]}})
    await start_webhook()
    assert "closed to namespace default" in await dry_run(
        cluster, pod("p", labels={"vgpu.io/queue": "q"})
    )
