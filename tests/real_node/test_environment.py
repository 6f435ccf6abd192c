"""The kubelet merges variables from the image, the agent, `envFrom` and `env`."""

import pytest

from tests.real_node.workloads import assigned, pod, received

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]


@pytest.fixture
def adopted(rig):
    rig.plane.kubectl("label", "namespace", "default", "vgpu.io/adopt=true")
    yield
    rig.plane.kubectl("label", "namespace", "default", "vgpu.io/adopt-")


async def test_a_config_map_cannot_widen_a_slice(rig, widened):
    (running,) = await rig.run(widened(pod("greedy", memory=1000, cores=10)))

    environment = await rig.environment(running)
    ((gpu, _, _),) = assigned(running)
    assert environment["HARMLESS"] == "kept"
    assert environment["NVIDIA_VISIBLE_DEVICES"] == gpu
    assert environment["CUDA_DEVICE_MEMORY_LIMIT_0"] == "1000m"
    assert received(environment) == [(gpu, 1000, 10)]


async def test_in_an_adopted_namespace_a_pod_that_asks_for_no_gpu_sees_none(rig, adopted, widened):
    async def answered():
        """This webhook fails open after a second, which a busy machine can take."""
        (created,) = await rig.submit(widened(pod("plain")))
        if not (changed := "env" in created["spec"]["containers"][0]):
            await rig.delete_pod("plain")
        return changed

    await rig.until(answered, "the webhook to change the pod")

    environment = await rig.environment(await rig.running("plain"))
    assert environment["HARMLESS"] == "kept"
    assert environment["NVIDIA_VISIBLE_DEVICES"] == "void"
