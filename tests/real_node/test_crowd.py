"""Forty pods on the node, and what restarts do to them."""

import pytest

from tests.real_node import workloads
from tests.real_node.workloads import assigned, container_id, received

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]

SIZES = {f"crowd-{n}": (1000 + 101 * n, 1 + n % 13) for n in range(40)}


@pytest.fixture(scope="module")
async def crowd(installed):
    pods = (workloads.pod(name, memory=mib, cores=cores) for name, (mib, cores) in SIZES.items())
    try:
        yield await installed.run(*pods)
    finally:
        await installed.clear()


async def test_forty_pods_submitted_at_once_each_get_their_own_slice(watched, crowd):
    for pod, size in zip(crowd, SIZES.values(), strict=True):
        slices = received(await watched.environment(pod))
        assert slices == assigned(pod)
        assert [each[1:] for each in slices] == [size]


@pytest.mark.parametrize("program", ["kubelet", "agent", "operator"])
async def test_a_restart_disturbs_no_pod_and_new_ones_still_start(watched, crowd, program):
    await watched.restart(program)

    # The kubelet admits old pods before new ones, so by now it has judged the crowd.
    await watched.submit_patiently(workloads.pod(f"after-{program}", memory=777, cores=7))
    newcomer = await watched.running(f"after-{program}")
    slices = received(await watched.environment(newcomer))
    assert slices == assigned(newcomer)
    assert [each[1:] for each in slices] == [(777, 7)]

    alive = watched.kubernetes.running_containers()
    for before in crowd:
        now = await watched.pod(before["metadata"]["name"])
        assert now["status"]["phase"] == "Running"
        assert now["status"]["containerStatuses"][0]["restartCount"] == 0
        assert container_id(now) == container_id(before)
        assert container_id(now) in alive
        assert assigned(now) == assigned(before)
