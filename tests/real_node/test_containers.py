import pytest

from tests.real_node.kubernetes import NODE, has_cdi
from tests.real_node.workloads import assigned, container, pod, received
from vgpu_agent.deviceplugin.pod_resources import PodResources

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


async def test_init_sidecar_and_app_containers_each_get_their_own_slice(rig):
    sizes = {"init": (8000, 40), "sidecar": (1000, 5), "a": (2000, 10), "b": (3000, 20)}
    asks = {name: {"memory": mib, "cores": cores} for name, (mib, cores) in sizes.items()}
    init = [
        container("init", ends=True, **asks["init"]),
        container("sidecar", sidecar=True, **asks["sidecar"]),
    ]
    apps = container("a", **asks["a"]), container("b", **asks["b"])

    (running,) = await rig.run(pod("many", *apps, init=init))

    for name, size in sizes.items():
        slices = received(await rig.environment(running, name))
        assert slices == assigned(running, name)
        assert [each[1:] for each in slices] == [size]


async def test_a_container_that_asks_for_no_gpu_sees_none_whatever_its_image_says(rig):
    mixed, plain = await rig.run(
        pod("mixed", container(memory=1000), container("helper")), pod("plain")
    )

    helper = await rig.environment(mixed, "helper")
    assert helper["NVIDIA_VISIBLE_DEVICES"] == "void"
    assert "VGPU_GPUS" not in helper
    assert (await rig.environment(plain))["NVIDIA_VISIBLE_DEVICES"] == "all"


async def test_the_kubelets_device_ids_belong_to_the_assigned_gpus(rig):
    gpus = await rig.gpus()
    pair = pod("pair", gpu=2, memory=1000)
    pair["metadata"]["annotations"]["vgpu.io/gpus"] = f"{gpus[2]},{gpus[5]}"

    (running,) = await rig.run(pair)

    assert {gpu for gpu, _, _ in assigned(running)} == {gpus[2], gpus[5]}
    assert received(await rig.environment(running)) == assigned(running)
    listed = dict(await PodResources(rig.sandbox.path("/var/lib/kubelet")).list())
    ids = listed["default/pair"]["main"]
    assert sorted(each.partition("::")[0] for each in ids) == sorted([gpus[2], gpus[5]])


async def test_the_node_takes_claims_only_if_its_containerd_has_cdi(rig):
    status = await rig.vgpunode_when(NODE, lambda status: status["claims"] == has_cdi())
    assert ("has no CDI" in status["claimsReason"]) != has_cdi()
