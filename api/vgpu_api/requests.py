"""What a pod takes from its node, counted as the kubelet and kube-scheduler count it."""

from vgpu_api import quantity
from vgpu_api.objects import Quantities, Quantity
from vgpu_api.pods import Container, ContainerStatus, Pod

Amounts = dict[str, int]


def amounts(quantities: Quantities) -> Amounts:
    return {name: quantity.of_resource(name, text) for name, text in quantities.items()}


def of_pod(pod: Pod) -> Amounts:
    spec = pod.spec
    peak: Amounts = {}
    lasting: Amounts = {}
    resized = {status.name: status for status in pod.status.containers if status.resources}
    resize = pod.status.condition("PodResizePending")
    given_up = resize is not None and resize.reason == "Infeasible"
    for container in spec.init_containers:
        if container.restart_policy == "Always":
            _add(lasting, _of_lasting(container, resized.get(container.name), given_up))
        else:
            wanted = _thousandths(container.requests)
            _raise_to(peak, {name: n + lasting.get(name, 0) for name, n in wanted.items()})
    for container in spec.containers:
        _add(lasting, _of_lasting(container, resized.get(container.name), given_up))
    _raise_to(peak, lasting)
    if spec.resources:
        peak |= _thousandths(spec.resources.requests)
    _add(peak, _thousandths(spec.overhead))
    # 0.3Gi and 0.7Gi make exactly 1Gi only if the sum is rounded, and not each part.
    totals = {name: n if name == "cpu" else -(-n // 1000) for name, n in peak.items() if n > 0}
    return totals | {"pods": 1}


def _of_lasting(container: Container, status: ContainerStatus | None, given_up: bool) -> Amounts:
    """During a resize, a container holds the larger of its old and its new size."""
    if status is None or status.resources is None:
        return _thousandths(container.requests)
    held = {} if given_up else _thousandths(container.requests)
    _raise_to(held, _thousandths(status.resources.requests))
    _raise_to(held, _thousandths(status.allocated_resources))
    return held


def _thousandths(quantities: Quantities) -> Amounts:
    return {name: _in_thousandths(text) for name, text in quantities.items()}


def _in_thousandths(text: Quantity) -> int:
    exact = quantity.parse(text, scale=1000)
    return exact if exact < quantity.LARGEST else quantity.parse(text) * 1000


def _add(total: Amounts, more: Amounts) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def _raise_to(peak: Amounts, floor: Amounts) -> None:
    for name, amount in floor.items():
        peak[name] = max(peak.get(name, 0), amount)
