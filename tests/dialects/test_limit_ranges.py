"""LimitRanges and ResourceQuotas on the real API server see the pod that its author wrote."""

import json
import re

import msgspec
import pytest
import yaml

from tests.dialects.builders import hami, kai, koordinator, volcano
from tests.support.builders import container, pod
from tests.support.chart import REPO
from tests.support.cluster import eventually
from tests.support.webhook import PLAIN, dry_run
from vgpu_api import asks
from vgpu_api.k8s.pods import Pod

QUOTAS = "/api/v1/namespaces/default/resourcequotas"
GPU = "nvidia.com/gpu"
WHOLE = "a whole GPU"


async def gets(cluster, manifest):
    """Returns what each container with GPUs would get, or why the pod is refused."""
    if isinstance(stored := await dry_run(cluster, manifest), str):
        return stored
    # A copy of the pod is admitted as it is.
    copied = {"namespace": "default", "name": "copy"}
    copied["annotations"] = stored["metadata"].get("annotations", {})
    again = await dry_run(cluster, {"metadata": copied, "spec": stored["spec"]})
    assert again["spec"] == stored["spec"]
    return [str(ask) for ask in asks.of_pod(msgspec.convert(stored, Pod).spec)]


def native(*containers, **limits):
    return pod("p", *containers, spec=PLAIN, **limits)


async def test_a_limit_range_on_nvidias_resource_means_what_it_did(cluster, start_adopting, limit):
    await start_adopting()
    in_other_words = [
        (native(memory=2000), ["2000 MiB"]),
        (volcano(number=1, memory=2000), ["2000 MiB"]),
        (koordinator(gpu=30), ["30% of memory and 30% of compute"]),
        (kai(gpu_fraction="0.5"), ["50% of memory"]),
    ]
    for default in 0, 1:
        await limit({"type": "Container", "max": {GPU: 1}, "default": {GPU: default}})
        for manifest, expected in [
            (native(), [WHOLE] * default),
            (hami(gpumem=2000), ["2000 MiB"] * default),
            (hami(gpu=0), []),
            (hami(gpu=1), [WHOLE]),
            (hami(gpu=1, gpumem=2000), ["2000 MiB"]),
            *in_other_words,
        ]:
            assert await gets(cluster, manifest) == expected
        assert f"maximum {GPU} usage per Container is 1" in await gets(cluster, hami(gpu=2))

    await limit({"type": "Container", "max": {GPU: 1}, "default": {GPU: 0}})
    unadopted = await dry_run(cluster, pod("p", spec=PLAIN | {"nodeName": "n"}))
    assert (unadopted["spec"]["schedulerName"], unadopted["spec"]["nodeName"]) == (
        "default-scheduler",
        "n",
    )


async def test_the_recipe_in_the_docs_caps_slices_in_every_dialect(cluster, start_adopting, limit):
    await start_adopting()
    blocks = re.findall(r"```yaml\n(.*?)```", (REPO / "docs/migration.md").read_text(), re.DOTALL)
    [recipe] = [yaml.safe_load(block) for block in blocks if "kind: LimitRange" in block]
    await limit(*recipe["spec"]["limits"])
    for manifest, expected in [
        (native(), []),
        (native(container(memory="16Gi", gpu=None), container("helper")), ["16384 MiB"]),
        (native(cores=20), ["20% of memory and 20% of compute"]),
        (hami(gpumem=16_384, gpucores=50), ["16384 MiB and 50% of compute"]),
        (volcano(number=1, memory_percentage=25), ["25% of memory"]),
        (koordinator(gpu_memory="8Gi"), ["8192 MiB"]),
        (kai(gpu_fraction="0.25"), ["25% of memory"]),
    ]:
        assert await gets(cluster, manifest) == expected
    for manifest, resource in [
        (native(gpu=1), "memory-percent"),
        (native(memory="17Gi"), "memory"),
        (hami(gpu=1), "memory-percent"),
        (hami(gpu=2, gpumem=1000), "gpu"),
        (volcano(number=1, memory=1000, cores=60), "cores"),
        (koordinator(gpu_memory="17Gi"), "memory"),
        (kai(gpu_fraction="0.5"), "memory-percent"),
    ]:
        assert f"maximum vgpu.io/{resource} usage" in await gets(cluster, manifest)


@pytest.fixture
async def quota_controller(cluster):
    plane = cluster.plane
    flags = f"--kubeconfig={plane.kubeconfig}", "--leader-elect=false", "--secure-port=0"
    command = [plane.programs / "kube-controller-manager", *flags, "--controllers=resourcequota"]
    cluster.processes.start("quotas", command)


async def test_a_quota_counts_a_translated_pod_once(cluster, start_adopting, quota_controller):
    async def until_used(count):
        async def check():
            quota = await cluster.get(f"{QUOTAS}/gpus")
            return quota["status"].get("used") == {key: str(count)}

        await eventually(check)

    async def is_full():
        return "exceeded quota" in await dry_run(cluster, hami(gpu=1))

    def named(name, manifest, **labels):
        return manifest | {"metadata": {"name": name, "namespace": "default", "labels": labels}}

    await cluster.add_node("n", *[10_000] * 8)
    await start_adopting()
    key = f"requests.{GPU}"
    await cluster.create(QUOTAS, {"metadata": {"name": "gpus"}, "spec": {"hard": {key: "4"}}})
    await until_used(0)

    async def is_in_force():
        return "exceeded quota" in await dry_run(cluster, hami(gpu=5))

    await eventually(is_in_force)
    await cluster.submit(named("old-stack", hami(gpu=1), **{"vgpu.io/adopt": "false"}))
    for name in "abc":
        await cluster.submit(named(name, hami(gpu=1)))
        await cluster.bound(name)
    await eventually(is_full)
    for name, makes_way in ("first", "a"), ("second", "old-stack"):
        await cluster.submit(named(name, volcano(number=1)))
        await cluster.waiting(name, "[OverQuota]")
        await cluster.delete_pod(makes_way)
        await cluster.bound(name)
    await until_used(2)
    await cluster.submit(named("third", hami(gpu=1)))
    await cluster.waiting("third", "[OverQuota]")
    for arguments in ["third"], ["-f", "-"]:
        _, output = await cluster.vgpu(
            "explain", *arguments, stdin=json.dumps(hami(gpu=1)).encode()
        )
        assert "allows 4, with 4 in use" in output
