import contextlib
import os
import shutil

import pytest

from tests.real_node import driver, images, old_version, sandbox
from tests.real_node.kubernetes import NODE_PROGRAMS, Kubernetes
from tests.real_node.rig import GPUS, ON_THE_DRIVER, SIMULATED, Rig
from tests.real_node.tenants import Tenants
from tests.support import chart
from vgpu_api.client.kube import Kube
from vgpu_cli.local import programs

_NEEDED = ("buildah", "busybox", "cc", "conntrack", "containerd", "ip", "nft", "runc")


@pytest.fixture(scope="package")
async def installed(request, tmp_path_factory):
    if os.geteuid() != 0 or not all(map(shutil.which, _NEEDED)):
        pytest.fail("these tests need root, and the packages that .ci/run installs", pytrace=False)
    folder = tmp_path_factory.mktemp("real-node")
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, folder)
        await programs.fetch(*programs.CONTROL_PLANE)
        await programs.fetch(NODE_PROGRAMS)
        await chart.helm()
        archives = await images.build(folder / "images")
        # Now, because in the sandbox pip would reach no index.
        if any("old_install" in test.fixturenames for test in request.session.items):
            source = old_version.unpack(folder / "old")
            archives.append(images.build_product(folder / "images", old_version.IMAGE, source))

        stack.enter_context(pytest.MonkeyPatch.context()).setenv("no_proxy", "*")
        kubernetes = Kubernetes(folder, stack.enter_context(sandbox.entered()))
        stack.callback(kubernetes.processes.kill_all)
        await kubernetes.start(archives)
        driver.install(kubernetes.sandbox)
        rig = Rig(
            kubernetes, await stack.enter_async_context(Kube.connect(kubernetes.plane.target))
        )
        try:
            await rig.install()
        finally:
            _describe(rig)
        yield rig


@pytest.fixture(scope="module")
async def stub_gpu(installed):
    """For this module's tests, the agent does not simulate. Gives the UUID of the stub's GPU."""
    try:
        await installed.upgrade(ON_THE_DRIVER)
        (gpu,) = (await installed.offers(1))["gpus"]
        yield gpu["uuid"]
    finally:
        await installed.upgrade(SIMULATED)
        await installed.offers(GPUS)


@pytest.fixture
def watched(installed):
    """Fails a test during which our programs crashed or were refused something."""
    before = installed.troubles()
    yield installed
    _describe(installed)
    assert installed.troubles() == before


@pytest.fixture
async def rig(watched):
    """Leaves no workload behind."""
    yield watched
    await watched.clear()


@pytest.fixture
async def tenants(rig):
    tenants = Tenants(rig)
    yield tenants
    await tenants.end()


@pytest.fixture
def widened(rig):
    """Gives a pod an `envFrom` whose ConfigMap asks for more than any slice."""
    data = "NVIDIA_VISIBLE_DEVICES=all", "CUDA_DEVICE_MEMORY_LIMIT_0=70000m", "HARMLESS=kept"
    rig.plane.kubectl("create", "configmap", "wide", *(f"--from-literal={each}" for each in data))

    def widen(pod):
        pod["spec"]["containers"][0]["envFrom"] = [{"configMapRef": {"name": "wide"}}]
        return pod

    yield widen
    rig.plane.kubectl("delete", "configmap", "wide")


def _describe(rig):
    """pytest shows this when the test has failed."""
    print(rig.plane.kubectl("get", "pods,events", "--all-namespaces")[-10_000:])
    for name in "containerd", "kubelet":
        print(f"--- {name}\n{rig.processes.log_of(name).read_text()[-5_000:]}")
    for component in "operator", "agent":
        print(f"--- {component}\n{rig.log_of(component)[-10_000:]}")
