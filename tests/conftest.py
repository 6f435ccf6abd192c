import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import webhook
from tests.support.chart import REPO
from tests.support.cluster import Cluster
from tests.support.planning import Plan
from tests.support.proxy import Proxy
from vgpu_api.client.kube import Kube
from vgpu_cli.local.control_plane import ControlPlane

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Sends the tests that share a module's or a package's fixture to one worker.

    That fixture is then set up once. Every other test goes to whichever worker is free.
    """
    for item in items:
        scopes = {versions[-1].scope for versions in item._fixtureinfo.name2fixturedefs.values()}
        if "package" in scopes:
            item.add_marker(pytest.mark.xdist_group(item.getparent(pytest.Package).nodeid))
        elif "module" in scopes:
            item.add_marker(pytest.mark.xdist_group(item.getparent(pytest.Module).nodeid))


@pytest.fixture(scope="session")
async def plane(tmp_path_factory):
    plane = ControlPlane(tmp_path_factory.mktemp("control-plane"))
    try:
        await plane.start()
        await plane.apply_crds(REPO / "crds")
        yield plane
    finally:
        plane.processes.kill_all()
        shutil.rmtree(plane.folder)


@pytest.fixture
async def cluster(plane):
    folder = Path(tempfile.mkdtemp(prefix="vgpu-"))  # Short, because it holds sockets.
    async with Kube.connect(plane.target) as kube:
        cluster = Cluster(plane, kube, folder)
        yield cluster
        await cluster.empty()
    logs = {path.name: path.read_text() for path in (folder / "logs").iterdir()}
    shutil.rmtree(folder)
    for name, log in logs.items():
        print(f"--- {name}\n{log[-20_000:]}")  # pytest shows this when the test has failed.
    assert not [name for name, log in logs.items() if "Traceback" in log]


@pytest.fixture
async def proxy(cluster):
    async with Proxy(cluster.plane, cluster.folder).running() as proxy:
        yield proxy
        cluster.processes.kill_all()


@pytest.fixture
async def start_webhook(cluster):
    async with webhook.starter(cluster) as start:
        yield start


@pytest.fixture
def plan():
    return Plan()
