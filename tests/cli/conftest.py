import pytest

from tests.cli.installation import Installation


@pytest.fixture
async def installation(cluster):
    async with Installation.of(cluster) as installation:
        yield installation
