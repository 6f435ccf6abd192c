"""`vgpu doctor --probe` with the real API server and operator. The tests play the kubelet."""

import asyncio
import json
import signal

import pytest

from tests.cli.installation import NAMESPACE, ended, in_state, words
from tests.support import builders, chart
from tests.support.cluster import eventually, reason_of, slices_of
from tests.support.webhook import dry_run
from vgpu_api.client import paths
from vgpu_api.k8s.objects import Node
from vgpu_cli.local.processes import VGPU

CAPPED = {"enforcement": "preload"}


async def add_node(installation, name="n", mib=10_000, status=CAPPED, **node):
    [gpu] = await installation.cluster.add_node(name, mib, status=status, **node)
    await installation.add_agent(name)
    return gpu


def all_well(pod, **changes):
    gpus = [each["gpu"] for each in slices_of(pod)["probe"]]
    seen = {"told": gpus, "gpus": gpus, "allocated_below": True, "allocated_above": False}
    return json.dumps(seen | {"attributed_mib": 776, "free_mib": 9000} | changes)


async def probe(installation, *flags, **changes):
    """Returns the pod as well."""
    doctor = asyncio.create_task(installation.doctor("--probe=n", *flags))
    pod = await installation.bound_probe()
    await installation.finish(pod, all_well(pod, **changes))
    return *await doctor, pod


async def test_the_pod_is_made_from_the_installed_objects_and_deleted(cluster, installation):
    await installation.upgrade(
        "image=example.com/vgpu:7",
        "imagePullSecrets[0].name=pull",
        "runtimeClassName=nvidia",
        "tolerate={gpu}",
        '--set-json=agent.tolerations=[{"key": "team", "operator": "Exists"}]',
    )
    taints = [{"key": key, "effect": "NoSchedule"} for key in ("gpu", "team")]
    gpu = await add_node(installation, spec={"taints": taints})
    await add_node(installation, "tighter", 2000)
    await cluster.start_operator()

    code, found = await installation.doctor("--probe=n")
    assert code == 1
    assert 'RuntimeClass "nvidia" not found' in found[0]["message"]
    assert "runtimeClassName" in found[0]["fix"]

    classes = "/apis/node.k8s.io/v1/runtimeclasses"
    await cluster.create(classes, {"metadata": {"name": "nvidia"}, "handler": "nvidia"})
    try:
        code, found, pod = await probe(installation)
    finally:
        await cluster.delete(f"{classes}/nvidia")
    assert (code, [(f["level"], f["nodes"]) for f in found]) == (0, [("ok", ["n"])] * 4)
    assert gpu in found[0]["message"]
    spec, [container] = pod["spec"], pod["spec"]["containers"]
    assert container["image"] == "example.com/vgpu:7"
    assert (spec["imagePullSecrets"], spec["runtimeClassName"]) == ([{"name": "pull"}], "nvidia")
    assert container["securityContext"]["readOnlyRootFilesystem"]
    assert "--reach=above" in container["args"]
    assert spec["activeDeadlineSeconds"] == 120
    assert await installation.probes() == []


async def test_a_tenants_daemonset_of_our_name_is_not_taken_for_ours(cluster, installation):
    [theirs, _] = await chart.objects("DaemonSet", "image=theirs")
    assert theirs["metadata"]["name"] == "vgpu-agent"
    await add_node(installation)
    await cluster.start_operator()
    places = [f"/apis/apps/v1/namespaces/{name}/daemonsets" for name in ("default", "kube-public")]
    try:
        for place in places:
            await cluster.create(place, theirs | {"metadata": {"name": "vgpu-agent"}})
        *_, pod = await probe(installation)
    finally:
        for place in places:
            await cluster.delete(place)
    assert pod["spec"]["containers"][0]["image"] != "theirs"


@pytest.mark.parametrize(
    ("status", "reach", "changes", "caveat"),
    [
        ({}, "below", {"allocated_above": None}, "only the watchdog"),
        ({"simulated": True}, "variables", {"gpus": None, "allocated_below": False}, "simulated"),
    ],
)
async def test_the_probe_says_what_a_node_cannot_show(
    cluster, installation, status, reach, changes, caveat
):
    await add_node(installation, status=status)
    await cluster.start_operator()
    code, found, pod = await probe(installation, **changes)
    assert f"--reach={reach}" in pod["spec"]["containers"][0]["args"]
    assert code == 0
    assert caveat in words(found, "warning")
    assert "refused" not in words(found, "ok")


async def test_the_probe_evicts_nobody_from_a_full_node(cluster, installation):
    await add_node(installation)
    await cluster.start_operator()
    classes = "/apis/scheduling.k8s.io/v1/priorityclasses"
    await cluster.create(classes, {"metadata": {"name": "lowest"}, "value": -1_000_000})
    meek = builders.pod("meek", gpu=1, spec={"priorityClassName": "lowest"})

    async def class_is_known():
        return isinstance(await dry_run(cluster, meek), dict)

    try:
        await eventually(class_is_known)
        await cluster.submit(meek)
    finally:
        await cluster.delete(f"{classes}/lowest")
    await cluster.bound("meek")
    doctor = asyncio.create_task(installation.doctor("--probe=n"))

    async def refused():
        return [pod for pod in await installation.probes() if reason_of(pod)]

    [pod] = await eventually(refused)
    assert "PolicyNever" in reason_of(pod)
    assert "deletionTimestamp" not in (await cluster.pod("meek"))["metadata"]

    await cluster.delete_pod("meek")
    pod = await installation.bound_probe()
    await installation.finish(pod, all_well(pod))
    assert (await doctor)[0] == 0


async def test_the_wait_ends_and_the_agents_word_is_added(installation):
    condition = {"type": "NoRuntime", "status": "True", "reason": "None", "message": "install it"}
    await add_node(installation, status=CAPPED | {"conditions": [condition]})
    code, found = await installation.doctor("--probe=n", "--timeout=1")
    assert code == 1
    assert [each["message"] for each in found] == [
        "No operator placed the pod within 1 s.",
        "install it",
    ]
    assert await installation.probes() == []


@pytest.mark.parametrize(
    ("status", "cause", "cure"),
    [
        (
            in_state("Pending", waiting={"reason": "ErrImagePull", "message": "401"}),
            "cannot pull the image: ErrImagePull: 401",
            "imagePullSecrets",
        ),
        (ended(128, "StartError", "unresolvable CDI devices"), "cannot start", "nvidia-ctk"),
        (
            {"phase": "Failed", "reason": "UnexpectedAdmissionError", "message": "no slots"},
            "no slots",
            "component=agent",
        ),
    ],
)
async def test_a_pod_that_cannot_run_ends_the_wait(cluster, installation, status, cause, cure):
    await add_node(installation)
    await cluster.start_operator()
    doctor = asyncio.create_task(installation.doctor("--probe=n", "--timeout=3600"))
    await installation.set_status(await installation.bound_probe(), **status)
    code, [finding] = await doctor
    assert code == 1
    assert cause in finding["message"]
    assert cure in finding["fix"]
    assert await installation.probes() == []


async def test_a_pod_without_a_sandbox_is_explained_by_its_event(cluster, installation):
    await add_node(installation)
    await cluster.start_operator()
    doctor = asyncio.create_task(installation.doctor("--probe=n"))
    pod = await installation.bound_probe()
    event = {
        "metadata": {"generateName": "sandbox-"},
        "involvedObject": {key: pod["metadata"][key] for key in ("name", "namespace", "uid")},
        "type": "Warning",
        "reason": "FailedCreatePodSandBox",
        "message": 'no runtime for "nvidia" is configured',
    }
    await cluster.create(paths.events(NAMESPACE), event)
    await installation.set_status(pod, phase="Failed", reason="DeadlineExceeded")
    _, [finding] = await doctor
    assert event["message"] in finding["message"]
    assert "runtimeClassName" in finding["fix"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
async def test_a_signal_during_the_creation_leaves_no_pod(installation, proxy, number):
    await add_node(installation)

    async def interfere(request, forward):
        if request.method == "POST":
            doctor.send_signal(number)
        return await forward()

    proxy.interfere = interfere
    doctor = await asyncio.create_subprocess_exec(
        *VGPU, "doctor", "--probe=n", f"--kubeconfig={proxy.kubeconfig}"
    )
    assert await doctor.wait() == 130
    assert [path.count("vgpu-probe-") for path in proxy.writes] == [0, 1]
    assert await installation.probes() == []


async def test_a_node_that_cannot_be_probed_gets_no_pod(cluster, installation, proxy):
    await cluster.add_node("agentless", 10_000)
    flags = "--probe=agentless", "--probe=../\x1b[2J"
    code, output = await cluster.vgpu("doctor", *flags, kubeconfig=proxy.kubeconfig)
    assert (code, proxy.writes) == (1, [])
    assert "No agent runs on the node" in output
    assert "has no VGPUNode" in output
    assert r"On: ../\x1b[2J" in output


async def test_without_the_chart_there_is_nothing_to_probe_with(cluster):
    code, output = await cluster.vgpu("doctor", "--probe=n")
    assert code == 1
    assert "Install the chart" in output


async def test_helms_hook_probes_one_node_of_each_kind_under_its_own_role(cluster, installation):
    await add_node(installation, "emptiest", 20_000)
    await add_node(installation, "its-like")
    await add_node(installation, "cordoned", 30_000, spec={"unschedulable": True})
    await add_node(installation, "newer", status=CAPPED | {"driverVersion": "615"})
    await add_node(installation, "small", 1000, status=CAPPED | {"driverVersion": "470"})
    await cluster.start_operator()
    for node in await cluster.kube.list(paths.NODES, Node):
        await cluster.vgpunode_when(node.key, lambda status: status.get("usage"))
    [hook] = await chart.objects("Pod", f"--namespace={NAMESPACE}", with_tests=True)
    await cluster.create(f"{paths.pods(NAMESPACE)}?dryRun=All", hook)
    account = hook["spec"]["serviceAccountName"]
    token = cluster.plane.kubectl("create", "token", account, "-n", NAMESPACE).strip()
    kubeconfig = cluster.plane.write_kubeconfig(cluster.folder / "hook", token=token)
    command, *flags = hook["spec"]["containers"][0]["args"]
    assert command == "doctor"

    doctor = asyncio.create_task(installation.doctor(*flags, kubeconfig=kubeconfig))
    pod = await installation.bound_probe("emptiest")
    await installation.finish(pod, all_well(pod))
    await installation.set_status(
        await installation.bound_probe("newer"), **ended(139, "Error", "")
    )
    code, found = await doctor
    assert code == 1
    levels = {(*each["nodes"], each["level"]) for each in found}
    assert levels == {("emptiest", "ok"), ("newer", "error")}
    assert "status 139" in words(found, "error")
    assert await installation.probes() == []


def test_the_plain_file_has_no_hook():
    assert [o for o in chart.plain_objects() if "helm.sh/hook" in str(o["metadata"])] == []
