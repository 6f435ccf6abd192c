import pytest

from tests.support.gpu_node import GpuNode


@pytest.fixture
async def node(cluster):
    node = GpuNode(cluster)
    yield node
    await node.stop()
