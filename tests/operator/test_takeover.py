"""Which failures a new leader outlasts while it voids its predecessor's Bindings."""

from unittest import mock

import pytest

from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_api.client.failures import KubeError
from vgpu_operator.writing import takeover
from vgpu_operator.writing.writer import Writer


@pytest.mark.parametrize(
    ("error", "writes"),
    [
        (KubeError(500, "etcdserver: leader changed"), 2),
        (KubeError(502, "bad gateway"), 2),
        (KubeError(500, "failed calling webhook"), 1),
        (KubeError(404, "not found"), 1),
    ],
)
async def test_a_takeover_writes_again_only_after_an_error_that_passes(error, writes):
    kube = mock.AsyncMock()
    kube.list.return_value = [as_pod(pod("p", gpu=1))]
    kube.patch.side_effect = [error, None]
    await takeover.void_bindings(Writer(kube, mock.AsyncMock()), fields="", schedulers=["vgpu"])
    assert kube.patch.await_count == writes
