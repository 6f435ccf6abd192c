"""Upgrading, handing the node back, and removing the product, all under a running pod."""

import pytest

from tests.real_node import workloads
from tests.real_node.kubernetes import NODE
from tests.real_node.rig import CHART, SIMULATOR_FILE
from tests.support.chart import NAMESPACE
from vgpu_api import names
from vgpu_api.client import paths

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


async def test_no_pod_restarts_and_nothing_of_ours_is_left_in_the_way(rig):
    kubectl = rig.plane.kubectl
    [before] = await rig.run(workloads.pod("steady", memory=1000))
    old = {
        pod["metadata"]["uid"] for part in ("operator", "agent") for pod in await rig.ready(part)
    }

    # Simulating this way also drops the agent's privileges.
    values = f"agent.simulate={SIMULATOR_FILE},adopt=everywhere,operator.kubeQPS=500"
    await rig.helm("upgrade", "vgpu", CHART, f"--set={values}", "--wait")
    for part in "operator", "agent":
        assert old.isdisjoint(pod["metadata"]["uid"] for pod in await rig.ready(part))
    theirs = workloads.pod("hami")
    theirs["spec"]["containers"][0]["resources"] = {"limits": {"nvidia.com/gpumem": "3000"}}
    await rig.submit_patiently(theirs)
    assert (await rig.environment(await rig.running("hami")))["VGPU_MEMORY_MIB"] == "3000"
    code, findings = await rig.vgpu("doctor")
    assert code == 0, findings
    assert [line.split()[1] for line in findings.splitlines() if line.startswith("warning")] == [
        "enforcement"
    ]

    kubectl("label", "node", NODE, f"{names.ENABLED}-")
    await rig.vgpunode_when(NODE, lambda status: status["usage"]["ready"] == "False")
    await rig.uninstall()
    hooks = "mutatingwebhookconfigurations,validatingadmissionpolicies,clusterroles"
    assert "vgpu" not in kubectl("get", hooks, "-o", "name")
    await rig.run(workloads.pod("plain"))
    await rig.kube.request("POST", paths.pods("default"), theirs | {"metadata": {"name": "late"}})
    kubectl("delete", "-f", CHART.parents[1] / "crds", "--timeout=120s")
    kubectl("delete", "namespace", NAMESPACE, "--timeout=120s")
    assert (await rig.pod("steady"))["status"]["containerStatuses"] == before["status"][
        "containerStatuses"
    ]

    await rig.install()
    await rig.vgpunode_when(NODE, lambda status: status.get("usage", {}).get("pods") == 2)
