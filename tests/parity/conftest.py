import functools
import shutil

import pytest

from tests.parity import comparison, staging
from tests.parity.kube_scheduler import KubeScheduler
from tests.support.chart import REPO
from vgpu_api.client.kube import Kube
from vgpu_cli.local.control_plane import WITHOUT_CONTROLLERS, ControlPlane


@pytest.fixture(scope="package")
async def compare(tmp_path_factory):
    """Has its own API server, as kube-scheduler's first lists would accept a stale watch cache."""
    flags = (*WITHOUT_CONTROLLERS, "--watch-cache=false")
    plane = ControlPlane(tmp_path_factory.mktemp("parity"), flags=flags)
    try:
        await plane.start()
        await plane.apply_crds(REPO / "crds")
        async with (
            Kube.connect(plane.target) as kube,
            KubeScheduler(plane, kube).serving() as kube_scheduler,
        ):
            await staging.create_namespaces(kube)
            yield functools.partial(comparison.compare, kube, kube_scheduler)
    finally:
        plane.processes.kill_all()
        shutil.rmtree(plane.folder)
