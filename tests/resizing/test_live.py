"""The command, the operator and the agent, on the real API server."""

import asyncio
from pathlib import Path

from tests.support.builders import MIB, container, pod
from tests.support.cluster import eventually, slices_of
from vgpu_agent.slices import size_files
from vgpu_api import names
from vgpu_cli.local.kubelet import container_id


async def test_the_command_resizes_under_the_drivers_limits_and_says_why_it_waits(cluster, node):
    def use(mib):
        node.simulate({"model": "T4", "processes": [{"pid": 7, "memoryMiB": mib}]}, driver="615.10")

    async def limit_is(mib):
        await eventually(lambda: node.nvml.memory_limits == {(node.uuids[0], cgroup): mib * MIB})

    node.write_on_host("/sys/fs/cgroup/cgroup.controllers")
    await node.set_profile(driverLimits=True, evictAfterSeconds=1)
    await node.start_as_if_real("T4", driver="615.10")
    admitted = await node.run(pod("p", memory=8192), main=[(0, 8192)])
    await cluster.start_operator()
    uid = admitted.pod.metadata.uid
    cgroup = f"/sys/fs/cgroup/kubepods/pod{uid}/{container_id(uid, 'main')}"
    node.host.path(cgroup).mkdir(parents=True)
    node.add_process(7, admitted)
    mounts = {each.container_path: each.host_path for each in admitted.responses["main"].mounts}
    size_file = Path(mounts[size_files.FOLDER_IN_CONTAINER], size_files.FILE)
    assert size_file.read_text() == "8192\n"

    code, output = await cluster.vgpu("resize", "p", "--memory=12Gi")
    assert (code, output.splitlines()[-1]) == (0, "default/p: main=12Gi: The size is in force.")
    assert (size_file.read_text(), list(node.nvml.memory_limits.values())) == (
        "12288\n",
        [12288 * MIB],
    )

    use(11_000)
    await eventually(lambda: node.inside.enforcer.measured.uses)
    await cluster.submit(pod("next", memory=10_240))
    code, output = await cluster.vgpu("resize", "pod/p", "-c", "main", "--memory", "4Gi")
    assert code == 3
    assert "container main uses 11000 MiB" in output
    assert "Resize: main=4Gi: Waiting: container main" in (await cluster.vgpu("explain", "p"))[1]
    await limit_is(11_000)
    await cluster.waiting("next")

    use(3000)
    await limit_is(4096)
    assert (await node.outcome("next"))["status"]["phase"] == "Running"
    assert slices_of(await cluster.pod("p"))["main"][0]["memoryMiB"] == 4096
    assert await cluster.events("p", "SliceExceeded") == []
    [warning] = await cluster.events("p", "NotResized")
    assert warning.startswith("main=4Gi: Waiting: container main uses 11000 MiB")

    await cluster.resize("p", None)
    await cluster.pod_when("p", lambda pod: "vgpu.io/Resized" not in str(pod["status"]))


async def test_the_command_names_what_it_cannot_do(cluster):
    await cluster.add_node("n", 10_240)
    limits = [{"type": "Container", "max": {names.MEMORY: "4Gi"}}]
    body = {"metadata": {"name": "slices"}, "spec": {"limits": limits}}
    await cluster.kube.post("/api/v1/namespaces/default/limitranges", body)
    await cluster.start_operator()
    await cluster.submit(pod("p", container("a", memory=1024), container("b", memory=1024)))
    await cluster.bound("p")
    refusals = {
        "p --cores=50": "compute cannot be changed",
        "p --memory=2Gi": "choose -c a or -c b",
        "p -c a --memory=5Gi": "LimitRange slices allows container a at most 4096 MiB",
        "absent --memory=2Gi": "there is no such pod",
    }
    answers = await asyncio.gather(*(cluster.vgpu("resize", *each.split()) for each in refusals))
    for (code, output), words in zip(answers, refusals.values(), strict=True):
        assert code == 1
        assert words in output
    assert "LimitRange slices allows" in await cluster.event("p", "NotResized")

    # The refused size of one container is no reason to refuse another's.
    code, _ = await cluster.vgpu("resize", "p", "-c", "b", "--memory=2Gi")
    held = slices_of(await cluster.pod("p"))
    assert (code, held["a"][0]["memoryMiB"], held["b"][0]["memoryMiB"]) == (0, 1024, 2048)
