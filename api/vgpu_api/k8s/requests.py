"""What a pod takes from its node, counted as the kubelet and kube-scheduler count it."""

import functools

from vgpu_api.k8s import quantity
from vgpu_api.k8s.objects import Quantities, Quantity
from vgpu_api.k8s.pods import ContainerStatus, Pod, PodStatus, Resources

Amounts = dict[str, int]


def amounts(quantities: Quantities) -> Amounts:
    return {name: quantity.of_resource(name, text) for name, text in quantities.items()}


def of_pod(pod: Pod) -> Amounts:
    spec = pod.spec
    peak: Amounts = {}
    lasting: Amounts = {}
    resized = {status.name: status for status in pod.status.containers if status.resources}
    resize = pod.status.condition("PodResizePending") if resized or spec.resources else None
    given_up = resize is not None and resize.reason == "Infeasible"
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            _add(lasting, _held(container.requests, resized.get(container.name), given_up))
        else:
            wanted = _thousandths(container.requests)
            _raise_to(peak, {name: n + lasting.get(name, 0) for name, n in wanted.items()})
    for container in spec.containers:
        _add(lasting, _held(container.requests, resized.get(container.name), given_up))
    _raise_to(lasting, peak)
    peak = lasting
    if spec.resources:
        own = _pod_level(spec.resources, of_containers=peak)
        # The status also sums up resources that only the containers ask for.
        peak |= {name: n for name, n in _held(own, pod.status, given_up).items() if name in own}
    _add(peak, _thousandths(spec.overhead))
    # 0.3Gi and 0.7Gi make exactly 1Gi only if the sum is rounded, and not each part.
    totals = {name: n if name == "cpu" else -(-n // 1000) for name, n in peak.items() if n > 0}
    return totals | {"pods": 1}


def _pod_level(resources: Resources, of_containers: Amounts) -> Quantities:
    """Returns the pod-level requests.

    It applies the API server's defaults, which a manifest lacks until it is submitted.
    """
    defaults = {
        name: limit
        for name, limit in resources.limits.items()
        if name not in of_containers or name.startswith("hugepages-")
    }
    return defaults | resources.requests


def _held(
    wanted: Quantities, status: ContainerStatus | PodStatus | None, given_up: bool
) -> Amounts:
    """During a resize, a container or a pod holds the larger of its old and its new size."""
    if status is None or status.resources is None:
        return _thousandths(wanted)
    held = {} if given_up else _thousandths(wanted)
    _raise_to(held, _thousandths(status.resources.requests))
    _raise_to(held, _thousandths(status.allocated_resources))
    return held


def _thousandths(quantities: Quantities) -> Amounts:
    return {name: _in_thousandths(text) for name, text in quantities.items()}


@functools.lru_cache(maxsize=4096)
def _in_thousandths(text: Quantity) -> int:
    exact = quantity.parse(text, scale=1000)
    return exact if exact < quantity.LARGEST else quantity.parse(text) * 1000


def _add(total: Amounts, more: Amounts) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def _raise_to(peak: Amounts, floor: Amounts) -> None:
    for name, amount in floor.items():
        peak[name] = max(peak.get(name, 0), amount)
