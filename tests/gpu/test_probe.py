"""`vgpu doctor --probe`, with its pod's command in a real container beside the real agent."""

import asyncio
import ctypes.util
import os
import sys

import pytest

from tests.cli.installation import NAMESPACE, Installation, words
from tests.gpu.machine import LIBVGPU
from tests.support.cluster import eventually
from tests.support.runc import Container
from vgpu_cli.local.kubelet import container_id

REPORT = "/dev/shm/report"


@pytest.fixture
def driver(driver):
    """A node that waits for the library would take no probe."""
    return driver if LIBVGPU else driver._replace(agent_flags=(*driver.agent_flags, "--no-preload"))


@pytest.fixture
async def installation(cluster, machine, monkeypatch):
    """Its containers share this machine's network, where the agent listens on loopback."""
    config_of = Container._config

    def without_a_network(*arguments):
        config = config_of(*arguments)
        config["linux"]["namespaces"].remove({"type": "network"})
        return config

    monkeypatch.setattr(Container, "_config", without_a_network)
    async with Installation.of(cluster) as installation:
        port = {"op": "replace", "value": machine.agent.port}
        port["path"] = "/spec/template/spec/containers/0/ports/0/containerPort"
        path = f"/apis/apps/v1/namespaces/{NAMESPACE}/daemonsets/vgpu-agent"
        await cluster.kube.patch(path, [port], "json")
        await installation.add_agent("n")
        yield installation


async def probe(installation, machine, *flags, without=()):
    """Does the kubelet's and the runtime's part. `without` names mounts that go missing."""
    await installation.cluster.start_operator()  # Only now, since `launch` binds its own pods.
    doctor = asyncio.create_task(installation.doctor("--probe=n"))
    pod = await installation.bound_probe()
    uid, [spec] = pod["metadata"]["uid"], pod["spec"]["containers"]

    async def running():
        return (await installation.probes())[0]["status"]["phase"] == "Running"

    await eventually(running)
    response = machine.devices.pods[uid].responses["probe"]
    for mount in [each for each in response.mounts if each.container_path in without]:
        response.mounts.remove(mount)
    container = Container(
        machine.folder, container_id(uid, "probe"), response, driver=machine.driver.folder
    ).start()
    try:
        own = {each["name"]: each["value"] for each in spec["env"] if "value" in each}
        env = container.env | own | {"PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-m", "vgpu_cli", *spec["args"], f"--report={REPORT}", *flags]
        child = await container.exec(
            "sh", "-c", f'"$@" >&2 && cat {REPORT}', "-", *command, env=env
        )
        await installation.finish(pod, (await child.stdout.read()).decode())
    finally:
        await container.kill()
    return await doctor


async def test_a_working_node_passes(installation, machine):
    code, found = await probe(installation, machine)
    assert code == 0, found
    assert f"saw exactly its GPU, {machine.uuids[0]}" in words(found, "ok")
    assert "allocated 256 MiB" in words(found, "ok")
    assert "The agent attributed" in words(found, "ok")
    if LIBVGPU:
        assert "past its slice, were refused" in words(found, "ok")
    else:
        assert "only the watchdog" in words(found, "warning")


async def test_a_cap_that_does_not_hold_fails(libvgpu, installation, machine):
    code, found = await probe(installation, machine, without=["/etc/ld.so.preload"])
    assert code == 1
    assert "past its slice, on a node that should cap it" in words(found, "error")


async def test_another_pods_memory_does_not_pass_for_its_own(installation, machine):
    neighbour = await machine.launch("neighbour", 4096)
    assert await (await neighbour.spawn()).allocate(1024)
    assert await neighbour.measured_mib() > 1024
    code, found = await probe(installation, machine, f"--pod={NAMESPACE}/other", "--wait-seconds=0")
    assert code == 1
    assert "The agent attributed 0 MiB" in words(found, "error")


async def test_an_agent_that_does_not_answer_is_named(installation, machine):
    nowhere = f"--metrics-url=http://127.0.0.1:{machine.agent.port}/nothing"
    code, found = await probe(installation, machine, nowhere, "--wait-seconds=0")
    assert code == 1
    assert "could not ask the agent what it attributes: HTTP Error 404" in words(found, "error")


async def test_a_container_without_the_driver_fails(installation, machine, tmp_path):
    if ctypes.util.find_library("cuda"):
        pytest.skip("this machine's own files, which stand for the image, have the driver")
    machine.driver = machine.driver._replace(folder=tmp_path)
    code, found = await probe(installation, machine, without=["/etc/ld.so.preload"])
    assert code == 1
    assert "no CUDA driver: libcuda.so.1: cannot open" in words(found, "error")
