import pytest


@pytest.fixture
async def stage(shared_stage):
    """Each module has its own `shared_stage`."""
    yield shared_stage
    await shared_stage.describe()
    await shared_stage.clear()
