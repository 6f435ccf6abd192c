"""A manifest can be applied again with the real kubectl, although its pod was rewritten."""

import asyncio
import copy
import json

import pytest

from tests.dialects.builders import hami, kai, koordinator, volcano
from tests.support.builders import container, pod
from tests.support.cluster import slices_of
from tests.support.webhook import PLAIN
from vgpu_api.client import paths

TAINT = {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}
IN_A_ZONE = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]
        }
    }
}
READS_A = {"env": [{"name": "A"}]}
SEES_ALL = {"env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "all"}, {"name": "A"}]}


def with_spec(manifest, **spec):
    return manifest | {"spec": manifest["spec"] | spec}


def written():
    tolerant = {"tolerations": [{"key": "spot", "operator": "Exists"}]}
    manifests = {
        "hami": hami({"nvidia.com/use-gputype": "A100"}, gpu=1, gpumem=2048),
        "hamis-scheduler": with_spec(hami(gpumem=2048), schedulerName="hami-scheduler"),
        "volcano": with_spec(volcano(number=1, memory=2048), **tolerant),
        "launcher": with_spec(volcano(), tolerations=[{"operator": "Exists"}]),
        "koordinator": koordinator(gpu=10),
        "kai": kai(gpu_fraction="0.1"),
        "native": pod("", memory="1.3Gi", spec={"schedulerName": "default-scheduler"}),
        "beside": pod("", container(memory=2048), container("b") | READS_A, spec=PLAIN),
        "no-gpu": pod("", container() | SEES_ALL, spec=PLAIN),
        "named": with_spec(hami(gpumem=2048), nodeName="n", affinity=IN_A_ZONE, **tolerant),
        "named-and-waiting": pod("", memory="2Gi", spec=PLAIN | {"nodeName": "absent"}),
    }
    for name, manifest in manifests.items():
        manifest["metadata"]["name"] = name
        manifest["spec"] = {key: value for key, value in manifest["spec"].items() if value}
    return manifests


async def kubectl(cluster, command, *manifests):
    """Returns the exit code, and all that it printed."""
    plane = cluster.plane
    own = f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.folder / 'cache'}"
    child = await asyncio.create_subprocess_exec(
        *(plane.programs / "kubectl", *own, *command.split(), "--filename=-"),
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    output, _ = await child.communicate("".join(map(json.dumps, manifests)).encode())
    return child.returncode, output.decode()


async def succeeds(cluster, command, *manifests):
    code, output = await kubectl(cluster, command, *manifests)
    assert code == 0, output


async def specs(cluster):
    return {each["metadata"]["name"]: each["spec"] for each in await cluster.pods()}


@pytest.mark.parametrize("removes", [False, True], ids=["adding", "removing"])
async def test_an_unchanged_pod_is_applied_again_and_a_changed_one_only_as_usual(
    cluster, start_adopting, removes
):
    await cluster.add_node("n", 80_000, labels={"zone": "a"}, spec=TAINT)
    settings = json.dumps({"removeForeignResources": removes})
    await start_adopting("--tolerate=gpu", f"--dialects={settings}")
    for first, side in ("apply", ""), ("apply --server-side", "--server-side"):
        manifests = written()
        await succeeds(cluster, first, *manifests.values())
        for name in manifests.keys() - {"no-gpu", "named-and-waiting"}:
            await cluster.bound(name)
        await cluster.waiting("named-and-waiting")
        stored = await specs(cluster)
        limits = stored["hami"]["containers"][0]["resources"]["limits"]
        assert ("nvidia.com/gpumem" not in limits) == removes

        await succeeds(cluster, f"apply {side}", *manifests.values())
        await succeeds(cluster, f"diff {side}", *manifests.values())
        assert await specs(cluster) == stored

        for manifest in manifests.values():
            manifest["spec"]["containers"][0]["image"] = "newer"
        await succeeds(cluster, f"apply {side}", *manifests.values())
        for spec in stored.values():
            spec["containers"][0]["image"] = "newer"
        assert await specs(cluster) == stored

        larger = copy.deepcopy(manifests["hami"])
        larger["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpumem"] = "3000"
        changed = [
            larger,
            with_spec(manifests["volcano"], schedulerName="kai-scheduler"),
            with_spec(manifests["named"], nodeName="other"),
            with_spec(manifests["named-and-waiting"], nodeName="n"),
        ]
        _, output = await kubectl(cluster, f"apply {side} --force-conflicts={bool(side)}", *changed)
        assert output.count("pod updates may not change fields") == len(changed)
        await cluster.delete(paths.pods("default"))


async def test_a_pod_from_kubectl_create_is_applied_server_side_without_a_conflict(
    cluster, start_adopting
):
    await start_adopting()
    manifests = [written()[name] for name in ("hami", "kai", "named-and-waiting")]
    await succeeds(cluster, "create", *manifests)
    await succeeds(cluster, "apply --server-side", *manifests)


async def test_no_valid_update_calls_the_webhook(cluster, start_adopting):
    async def calls():
        metrics = (await cluster.kube.request("GET", "/metrics")).decode().splitlines()
        counted = "apiserver_admission_webhook_admission_duration_seconds_count"
        return [line for line in metrics if line.startswith(counted) and "UPDATE" in line]

    await start_adopting()
    gated = with_spec(written()["volcano"], schedulingGates=[{"name": "example.com/gate"}])
    [stored] = await cluster.submit(gated)
    before, path = await calls(), paths.pod("default", "volcano")
    for patch in (
        {"metadata": {"labels": {"a": "b"}}},
        {"spec": {"containers": [{"name": "main", "image": "newer"}]}},
        {"spec": {"tolerations": [*stored["spec"]["tolerations"], {"operator": "Exists"}]}},
        {"spec": {"affinity": IN_A_ZONE, "nodeSelector": {"a": "b"}, "schedulingGates": None}},
    ):
        await cluster.kube.patch(path, patch, "strategic-merge")
    assert await calls() == before
    await cluster.kube.patch(path, {"spec": {"schedulerName": "volcano"}})
    assert await calls() != before


async def test_a_pod_that_names_its_node_runs_there_despite_a_cordon_and_a_taint(
    cluster, start_adopting
):
    await cluster.add_node("better", 10_000)
    await cluster.add_node("n", 10_000, labels={"zone": "a"}, spec=TAINT | {"unschedulable": True})
    await start_adopting()
    native = pod("native", memory=5000, spec=PLAIN | {"nodeName": "n"})
    for manifest in native, with_spec(hami(gpumem=5000), nodeName="n", affinity=IN_A_ZONE):
        await cluster.submit(manifest)
        bound = await cluster.bound(manifest["metadata"]["name"])
        assert (bound["spec"]["nodeName"], slices_of(bound)["main"][0]["memoryMiB"]) == ("n", 5000)
    await cluster.submit(pod("late", memory=5000, spec=PLAIN | {"nodeName": "n"}))
    await cluster.waiting("late", "1 node outside its node selector or node affinity")
