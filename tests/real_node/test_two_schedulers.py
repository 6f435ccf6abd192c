"""Both schedulers want the node's last CPU. VGPU_TEST_VACANCIES says how many times."""

import os

import pytest

from tests.real_node import workloads
from tests.real_node.kubernetes import NODE
from tests.support.vacancies import OURS, THEIRS, Vacancies
from vgpu_api.client import paths
from vgpu_api.k8s import pods, requests

pytestmark = [pytest.mark.root, pytest.mark.timeout(1800)]

VACANCIES = int(os.environ.get("VGPU_TEST_VACANCIES", "4"))
DONE = "/tmp/done"


@pytest.fixture(scope="module", autouse=True)
async def default_reports(installed):
    """Only at full size, since the Node's status plays no part and a restart takes time."""
    if at_full_size := "VGPU_TEST_VACANCIES" in os.environ:
        await installed.restart("kubelet", quick_reports=False)
    yield
    if at_full_size:
        await installed.restart("kubelet")


async def test_the_kubelet_fails_no_pod_and_slice_pods_get_their_share(rig):
    node = await rig.get(f"{paths.NODES}/{NODE}")
    used = sum(requests.of_pod(p).get("cpu", 0) for p in await rig.kube.list(paths.PODS, pods.Pod))
    free = requests.amounts(node["status"]["allocatable"])["cpu"] - used

    def manifest(name, scheduler):
        limits = {"memory": 1000} if scheduler == OURS else {}
        main = workloads.container(**limits)
        main["resources"]["requests"] = {"cpu": f"{free}m"}
        main["command"][-1] = f"until [ -e {DONE} ]; do sleep 0.2; done"
        body = workloads.pod(name, main)
        body["spec"]["restartPolicy"] = "Never"
        return body

    async def delete(name):
        await rig.running(name)
        await rig.kube.request("DELETE", paths.pod("default", name))

    async def finish(name):
        await rig.running(name)
        rig.plane.kubectl("exec", name, "--", "sh", "-c", f"(sleep 0.3; touch {DONE}) >&- 2>&- &")

    vacancies = Vacancies(rig, manifest)
    await vacancies.run(VACANCIES, delete, finish, finish)
    print("vacancies won:", dict(vacancies.winners))
    assert 3 * min(vacancies.winners[OURS], vacancies.winners[THEIRS]) >= VACANCIES - VACANCIES % 3
    assert not (await rig.get(f"{paths.NODES}/{NODE}"))["spec"].get("taints")
