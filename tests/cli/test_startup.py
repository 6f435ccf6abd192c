"""What the commands load as they start, and what they say when they cannot work."""

import pytest
import typer.main

from vgpu_agent.host import Host
from vgpu_api.client import paths
from vgpu_cli.local import kubelet
from vgpu_cli.main import app


@pytest.mark.parametrize("name", ["operator", "agent"])
def test_every_flag_has_a_variable(name):
    flags = {
        each.opts[0]: each.envvar for each in typer.main.get_command(app).commands[name].params
    }
    assert flags == {flag: "VGPU" + flag[1:].upper().replace("-", "_") for flag in flags}
    assert "--http-port" in flags


@pytest.mark.parametrize("content", [None, "", "{", "just text", "clusters: []"])
@pytest.mark.parametrize("command", [["operator"], ["agent", "--node-name=n"]])
async def test_a_missing_or_broken_kubeconfig_is_named_with_its_cure(cluster, command, content):
    kubeconfig = cluster.folder / "config"
    if content is not None:
        kubeconfig.write_text(content)
    code, output = await cluster.vgpu(*command, kubeconfig=kubeconfig)
    assert code == 1
    assert output.startswith(f"error: cannot use the kubeconfig {kubeconfig}")
    assert "Set KUBECONFIG" in output


async def test_rejected_credentials_stop_the_operator_with_a_clear_error(cluster):
    kubeconfig = cluster.plane.write_kubeconfig(cluster.folder / "config", token="wrong")
    code, output = await cluster.vgpu("operator", kubeconfig=kubeconfig)
    assert code == 1
    assert "The credentials are not accepted" in output


async def test_a_port_that_is_taken_stops_the_operator_and_is_named(cluster):
    code, output = await cluster.vgpu(
        "operator", "--host=127.0.0.1", f"--http-port={cluster.plane.port}"
    )
    assert code == 1
    assert f"cannot listen on port {cluster.plane.port}" in output


@pytest.mark.skipif(Host().driver().library is not None, reason="this machine has NVML")
async def test_without_nvml_the_agent_says_so_and_waits(cluster):
    await cluster.kube.post(paths.NODES, kubelet.node_manifest("n"))
    folders = [f"--kubelet-dir={cluster.folder}", f"--state-dir={cluster.folder}"]
    agent = await cluster.program("agent", "--node-name=n", *folders).start(ready=False)
    status = await cluster.vgpunode_when("n", lambda status: status.get("conditions"))
    assert "libnvidia-ml.so.1 was not found" in status["conditions"][0]["message"]
    assert "use --simulate" in agent.log
    assert not await agent.probe("readyz")


@pytest.mark.parametrize(
    ("command", "unneeded"),
    [
        (["status"], {"aiohttp.web", "cryptography", "grpc", "kopf", "prometheus_client", "rich"}),
        (["explain", "p"], {"aiohttp.web", "cryptography", "kopf", "prometheus_client", "rich"}),
        (["top"], {"numpy", "rich"}),
        (["doctor"], {"numpy", "rich"}),
        (["check"], {"aiohttp", "cryptography", "rich"}),
    ],
)
async def test_a_command_loads_no_large_library_that_it_does_not_use(
    cluster, monkeypatch, command, unneeded
):
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    _, output = await cluster.vgpu(*command)
    loaded = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "typer" in loaded
    assert not loaded & unneeded
