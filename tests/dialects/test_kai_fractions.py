"""KAI's requests by container, and their limits."""

import pytest

from tests.dialects.builders import admitted, hami, kai
from tests.support.builders import container
from vgpu_api.errors import InvalidError
from vgpu_cli import manifests
from vgpu_operator.parsing.dialects.options import DEFAULT

REQUEST = "nvidia.com/container.main.gpu-memory.request"
LIMIT = "nvidia.com/container.main.gpu-memory.limit"
MODE = "nvidia.com/container.main.gpu-compute.mode"
PORTION_LIMIT = "kai.scheduler/container.main.gpu-memory.portion.limit"
SIDE = "nvidia.com/container.side.gpu-memory.request"
COUNT = "gpu-fraction-num-devices"


def with_two_containers(annotations):
    manifest = kai()
    manifest["metadata"]["annotations"] = dict(annotations)
    manifest["spec"]["containers"].append(container("side"))
    return manifest


@pytest.mark.parametrize(
    ("annotations", "meaning"),
    [
        ({REQUEST: "8Gi"}, {"main": (1, 8192, 0)}),
        ({REQUEST: "4G"}, {"main": (1, 3815, 0)}),
        ({LIMIT: "8Gi"}, {"main": (1, 8192, 0)}),
        ({REQUEST: "4Gi", LIMIT: "6Gi", MODE: "time-slicing"}, {"main": (1, 6144, 0)}),
        ({REQUEST: "4Gi", COUNT: "2"}, {"main": (2, 4096, 0)}),
        ({SIDE: "2Gi"}, {"side": (1, 2048, 0)}),
        ({SIDE: "2Gi", "gpu-memory": "2048"}, {"side": (1, 2048, 0)}),
        ({SIDE: "2Gi", "gpu-fraction-container-name": "side"}, {"side": (1, 2048, 0)}),
        ({REQUEST: "4Gi", SIDE: "2Gi", COUNT: "2"}, {"main": (2, 4096, 0), "side": (2, 2048, 0)}),
        ({"gpu-memory": "2000", LIMIT: "4Gi"}, {"main": (1, 4096, 0)}),
        ({"gpu-memory": "2000", "gpu-memory.limit": "4Gi"}, {"main": (1, 4096, 0)}),
        ({"gpu-fraction": "0.25", "gpu-fraction.limit": "0.5"}, {"main": (1, "50%", 0)}),
        ({"gpu-fraction": "0.25", PORTION_LIMIT: "0.755"}, {"main": (1, "76%", 0)}),
        ({"gpu-fraction": "0.5", REQUEST: "20Gi"}, {"main": (1, 20_480, 0)}),
        (
            {"gpu-fraction": "0.5", PORTION_LIMIT: "0.8", REQUEST: "20Gi", LIMIT: "32Gi"},
            {"main": (1, "80%", 0)},
        ),
    ],
    ids=str,
)
def test_a_container_gets_its_limit_or_else_its_request(annotations, meaning):
    manifest = with_two_containers(annotations)
    assert admitted(manifest) == meaning
    assert admitted(manifest) == meaning


@pytest.mark.parametrize(
    ("annotations", "words"),
    [
        ({REQUEST: "4096"}, "gpu-memory.request: 4096 is under a MiB"),
        ({REQUEST: "-1Gi"}, "under a MiB"),
        ({REQUEST: ""}, "is not a number"),
        ({REQUEST: "8Gi", LIMIT: "4Gi"}, "less than the request"),
        ({"gpu-fraction": "0.5", PORTION_LIMIT: "0.4"}, "less than the request"),
        ({"gpu-fraction": "0.5", PORTION_LIMIT: "1.5"}, "between 0 and 1"),
        ({"gpu-fraction": "0.5", LIMIT: "8Gi"}, "write gpu-fraction.limit"),
        ({PORTION_LIMIT: "0.5"}, "is a limit for gpu-fraction"),
        ({REQUEST: "8Gi", "gpu-memory": "4096"}, "disagrees"),
        ({LIMIT: "8Gi", "gpu-memory.limit": "4Gi"}, "disagrees"),
        ({REQUEST: "8Gi", "gpu-fraction-container-name": "side"}, "without a request"),
        ({REQUEST.replace("main", "mian"): "8Gi"}, "mian.gpu-memory.request is for no container"),
        ({REQUEST: "8Gi", MODE: "sm-sharing"}, "gpu-compute.mode asks for compute that MPS"),
        ({REQUEST: "8Gi", MODE.replace("mode", "request"): "0.5"}, "gpu-compute.request asks"),
    ],
    ids=str,
)
def test_a_request_that_cannot_be_meant_is_refused_by_name(annotations, words):
    with pytest.raises(InvalidError, match=words):
        admitted(with_two_containers(annotations))


def test_a_misspelt_request_is_refused_though_nothing_else_makes_the_pod_ours():
    with pytest.raises(InvalidError, match="requests asks for an unknown kind"):
        admitted(hami({REQUEST + "s": "8Gi"}))


def test_a_request_by_container_does_not_go_with_whole_gpus():
    with pytest.raises(InvalidError, match="keep one"):
        admitted(hami({REQUEST: "8Gi"}, gpu=1))


@pytest.mark.parametrize(("limit", "warned"), [("4Gi", False), ("6Gi", True)])
def test_the_user_is_told_when_more_than_the_request_is_booked(limit, warned):
    manifest = with_two_containers({REQUEST: "4Gi", LIMIT: limit})
    assert len(manifests.admit(manifest, DEFAULT, ["vgpu"])) == warned
