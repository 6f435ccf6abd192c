"""`vgpu doctor --probe` and `helm test`, with the image on the real kubelet."""

import contextlib
import json
import subprocess

import pytest

from tests.cli.installation import words
from tests.gpu.machine import LIBVGPU
from tests.real_node.kubernetes import NODE
from tests.real_node.rig import ON_THE_DRIVER
from tests.real_node.tenants import CONTEXT_MIB
from tests.support.chart import NAMESPACE
from vgpu_api.client import paths

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


async def nothing_is_left(rig):
    """But for the hook's finished pod, which stays for its log, and is deleted here."""

    async def gone():
        probes = {"labelSelector": "app.kubernetes.io/component=probe"}
        return not await rig.kube.list(paths.pods(NAMESPACE), dict, probes)

    await rig.until(gone, "the probe's pod to go")
    kinds = "serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings"
    assert "vgpu-test" not in rig.plane.kubectl("get", kinds, "-n", NAMESPACE, "-o", "name")
    rig.plane.kubectl("delete", "pod", "-n", NAMESPACE, "vgpu-test", "--ignore-not-found")


async def test_helm_test_passes_on_simulated_gpus_and_says_what_it_cannot_show(rig, capfd):
    await rig.helm("test", "vgpu", "--logs")

    output = capfd.readouterr().out
    assert "was told of its GPU" in output
    assert "The GPUs are simulated" in output
    await nothing_is_left(rig)


async def test_helm_test_passes_only_if_the_library_caps_memory(stub_gpu, rig):
    """Without HAMi-core's, the node has one that loads and does nothing."""
    await rig.vgpunode_when(NODE, lambda status: status["enforcement"] == "preload")
    with contextlib.nullcontext() if LIBVGPU else pytest.raises(subprocess.CalledProcessError):
        await rig.helm("test", "vgpu")

    log = rig.plane.kubectl("logs", "-n", NAMESPACE, "vgpu-test")
    assert ("were refused" if LIBVGPU else "on a node that should cap it") in log
    await nothing_is_left(rig)


async def test_the_probe_sees_its_gpu_and_the_agent_sees_its_memory(stub_gpu, rig):
    await rig.upgrade(ON_THE_DRIVER, "--set=preload.enabled=false")
    await rig.vgpunode_when(NODE, lambda status: status["enforcement"] == "watchdog")

    code, output = await rig.vgpu("doctor", "--probe", NODE, "-o", "json")

    assert code == 0, output
    found = json.loads(output)["findings"]
    assert f"saw exactly its GPU, {stub_gpu}" in words(found, "ok")
    assert f"attributed {CONTEXT_MIB + 256} MiB" in words(found, "ok")
    assert "only the watchdog" in words(found, "warning")
    await nothing_is_left(rig)
