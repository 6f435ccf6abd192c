"""The chart's adoption webhook, called by the real API server."""

import pytest
import yaml

from tests.dialects.builders import hami, kai, koordinator, volcano
from tests.support import chart
from tests.support.chart import REPO
from tests.support.cluster import eventually, slices_of
from tests.support.webhook import dry_run, namespace_labels
from vgpu_cli.check import files
from vgpu_cli.check.drafts import in_all


@pytest.fixture
async def label(cluster):
    async with namespace_labels(cluster) as label:
        yield lambda value: label(adopt=value)


async def until_adopted(cluster, manifest, expected=True):
    async def check():
        stored = await dry_run(cluster, manifest)
        return isinstance(stored, dict) and (stored["spec"]["schedulerName"] == "vgpu") == expected

    await eventually(check)


async def test_every_dialect_runs_once_its_namespace_is_labelled(cluster, start_webhook, label):
    await cluster.add_node("n", *[20_000] * 4)
    await start_webhook()
    await until_adopted(cluster, hami(gpu=1), False)
    await label("true")
    await until_adopted(cluster, hami(gpu=1))
    written = {
        "hami": hami(gpu=2, gpumem=4096),
        "volcano": volcano(number=2, memory=4096),
        "koordinator": koordinator(**{"gpu.shared": 2}, gpu_memory="8Gi"),
        "kai": kai(gpu_memory="4096", gpu_fraction_num_devices="2"),
    }
    for name, manifest in written.items():
        manifest["metadata"]["name"] = name
        await cluster.submit(manifest)
        bound = await cluster.bound(name)
        assert [each["memoryMiB"] for each in slices_of(bound)["main"]] == [4096, 4096]
        assert name in bound["metadata"]["annotations"]["vgpu.io/asked"]
    assert "write 8192" in await dry_run(cluster, hami(gpumem="8Gi"))
    assert "MPS" in await dry_run(cluster, hami(**{"gpu.shared": 1}))
    staying = hami(gpu=1)
    staying["metadata"]["labels"] = {"vgpu.io/adopt": "false"}
    await until_adopted(cluster, staying, False)


async def test_the_whole_cluster_can_be_adopted_with_the_old_stacks_settings(
    cluster, start_webhook, label
):
    values = ["adopt=everywhere", r"dialects.resourceAliases.example\.com/gpu=nvidia.com/gpu"]
    [operator] = await chart.objects("Deployment", *values)
    arguments = operator["spec"]["template"]["spec"]["containers"][0]["args"]
    await start_webhook(
        *(each for each in arguments if each.startswith("--dialects")), values=values
    )
    renamed = hami()
    renamed["spec"]["containers"][0]["resources"] = {"limits": {"example.com/gpu": "1"}}
    await until_adopted(cluster, renamed)
    validator = hami(gpu=1)  # The GPU Operator's, which names its node.
    validator["metadata"]["labels"] = {"app": "nvidia-device-plugin-validator"}
    validator["spec"]["nodeName"] = "n"
    [container] = (await dry_run(cluster, validator))["spec"]["containers"]
    assert (container["resources"]["limits"], container.get("env")) == (
        {"nvidia.com/gpu": "1"},
        None,
    )
    await label("false")
    await until_adopted(cluster, renamed, False)


async def test_an_old_quota_holds_a_translated_pod_back(cluster, start_webhook, label):
    await cluster.add_node("n", 20_000, 20_000)
    await label("true")
    quotas = "/api/v1/namespaces/default/resourcequotas"
    hard = {"limits.nvidia.com/gpumem": "4000"}
    await cluster.create(quotas, {"metadata": {"name": "gpus"}, "spec": {"hard": hard}})
    await start_webhook()
    await until_adopted(cluster, manifest := hami(gpu=2, gpumem=2048))
    await cluster.submit(manifest)
    assert "would add 4096" in await cluster.waiting("p", "[OverQuota]")
    await cluster.kube.patch(f"{quotas}/gpus", {"spec": {"hard": dict.fromkeys(hard, "4096")}})
    await cluster.bound("p")


@pytest.mark.parametrize(
    ("example", "replicas", "slices"),
    [
        ("notebook", [1], [[(8192, 0)]]),
        ("inference", [2], [[(12_288, 40)]] * 2),
        ("mpi", [1, 2], [[], *[[(40_000, 100)] * 2] * 2]),
    ],
)
async def test_the_examples_are_admitted_and_bound(
    cluster, start_webhook, example, replicas, slices
):
    await cluster.add_node("n", *[40_000] * 4, status={"enforcement": "preload"})
    await start_webhook()
    path = REPO / f"manifests/examples/{example}.yaml"
    if yaml.safe_load(path.read_text().split("---")[0])["kind"] != "MPIJob":
        cluster.plane.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", path)
    drafts, _ = in_all(files.read_all([path])[0])
    bodies = [each.body for each, n in zip(drafts, replicas, strict=True) for _ in range(n)]
    for number, body in enumerate(bodies):
        own = {"name": f"p{number}", "namespace": "default"}
        await cluster.submit(body | {"metadata": body["metadata"] | own})
    bound = [slices_of(await cluster.bound(f"p{number}")) for number in range(len(bodies))]
    sizes = [[(s["memoryMiB"], s["cores"]) for held in pod.values() for s in held] for pod in bound]
    assert sizes == slices
