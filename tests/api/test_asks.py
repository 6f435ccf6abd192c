import pytest

from tests.support.builders import pod
from tests.support.planning import as_pod
from vgpu_api import asks
from vgpu_api.errors import InvalidError


def asks_of(**limits):
    return asks.of_pod(as_pod(pod("p", **limits)).spec)


@pytest.mark.parametrize(
    ("limits", "on_40000_mib"),
    [
        pytest.param({"gpu": 2}, (2, 40000, 100), id="a count alone means whole GPUs"),
        pytest.param({"memory": "8Gi"}, (1, 8192, 0), id="memory alone books no compute"),
        pytest.param({"memory": "1G"}, (1, 954, 0), id="memory is rounded up to a MiB"),
        pytest.param({"cores": 30}, (1, 12000, 30), id="cores alone take as much memory"),
        pytest.param({"memory_percent": 25, "cores": 0}, (1, 10000, 0), id="a share of memory"),
    ],
)
def test_each_form_of_request_gives_its_gpus_memory_and_cores(limits, on_40000_mib):
    [ask] = asks_of(**limits)
    assert (ask.gpus, ask.memory_on(40000), ask.cores) == on_40000_mib


def test_zeros_from_a_template_ask_for_nothing():
    assert asks_of(gpu=0, memory="0", cores=0) == ()


@pytest.mark.parametrize(
    ("limits", "cure"),
    [
        ({"memory": "4096"}, "4096 means bytes; write 4096Mi"),
        ({"memory": "8k"}, "8000 means bytes; write 8000Mi"),
        ({"memory": "0"}, "write at least 1Mi"),
        ({"memory": "9Ei"}, "more than any GPU has"),
        ({"cores": 130}, "130 is not a share of one GPU; write a percentage from 1 to 100"),
        ({"cores": 0}, "write a percentage from 1 to 100"),
        ({"memory_percent": 101}, "write a percentage from 1 to 100"),
        ({"memory": 1024, "memory_percent": 10}, "keep one"),
        ({"gpu": 0, "memory": 1024}, "0 is not a number of GPUs; write 1 to 64"),
        ({"gpu": 10**12}, "write 1 to 64"),
        ({"gpu": None, "memory": 1024}, "add vgpu.io/gpu: 1"),
    ],
)
def test_a_bad_request_names_its_container_and_the_cure(limits, cure):
    with pytest.raises(InvalidError, match=f"^container main: .*{cure}"):
        asks_of(**limits)
