import pytest

from tests.claims.world import World, stop_all
from tests.support import jobs


@pytest.fixture
def world():
    yield World()
    stop_all()


@pytest.fixture
async def controller_manager(cluster):
    async with jobs.controller(cluster.plane, "resourceclaim-controller"):
        yield
