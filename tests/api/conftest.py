import pytest

from tests.api.servers import Server


@pytest.fixture
async def server(tmp_path):
    async with Server(tmp_path).running() as server:
        yield server
