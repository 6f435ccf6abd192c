import msgspec
import pytest

from tests.support.builders import container, pod
from vgpu_api.k8s import requests
from vgpu_api.k8s.pods import Pod


def held(wanted, *, actual=None, allocated=None, pending=None, **spec):
    status = {"allocatedResources": allocated or {}}
    if actual:
        status["resources"] = {"requests": actual}
    if pending:
        status["conditions"] = [{"type": "PodResizePending", "status": "True", "reason": pending}]
    if wanted:
        spec["resources"] = {"requests": wanted}
    manifest = pod("p", container(cpu="500m", ram="1000"), spec=spec)
    return requests.of_pod(msgspec.convert(manifest | {"status": status}, Pod))


@pytest.mark.parametrize(
    ("wanted", "actual", "allocated", "pending", "cpus"),
    [
        pytest.param(1, 8, 1, None, 8, id="a pod that shrinks holds its old size"),
        pytest.param(8, 1, 1, "Deferred", 8, id="a pod that grows holds its new size"),
        pytest.param(1, 2, 4, None, 4, id="what the kubelet has set aside counts"),
        pytest.param(64, 2, 2, "Infeasible", 2, id="a size that can never fit does not count"),
    ],
)
def test_a_resized_pod_holds_the_larger_size_unless_the_resize_is_infeasible(
    wanted, actual, allocated, pending, cpus
):
    wanted, actual, allocated = ({"cpu": str(each)} for each in (wanted, actual, allocated))
    assert held(wanted, actual=actual, allocated=allocated, pending=pending)["cpu"] == 1000 * cpus


def test_the_spec_counts_where_the_kubelet_reports_no_size():
    assert held({"cpu": "4"}, pending="Infeasible")["cpu"] == 4000


def test_the_pods_status_counts_only_for_what_is_asked_at_its_level():
    reported = {"cpu": "8", "memory": "9000"}
    assert held({"cpu": "1"}, actual=reported) == {"cpu": 8000, "memory": 1000, "pods": 1}
    assert held(None, actual=reported) == {"cpu": 500, "memory": 1000, "pods": 1}


def test_overhead_comes_on_top_of_the_old_size():
    assert held({"cpu": "1"}, actual={"cpu": "8"}, overhead={"cpu": "250m"})["cpu"] == 8250


def test_a_pods_limit_is_its_request_unless_containers_ask_for_that_cpu_or_memory():
    main = container(ram="1000")
    main["resources"]["limits"]["hugepages-2Mi"] = "2Mi"
    limits = {"cpu": "4", "memory": "9000", "hugepages-2Mi": "8Mi"}
    manifest = pod("p", main, spec={"resources": {"limits": limits}})
    expected = {"cpu": 4000, "memory": 1000, "hugepages-2Mi": 8 * 2**20, "pods": 1}
    assert requests.of_pod(msgspec.convert(manifest, Pod)) == expected
