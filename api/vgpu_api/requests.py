"""What a pod takes from its node, counted as the kubelet and kube-scheduler count it."""

from vgpu_api import quantity
from vgpu_api.objects import Quantities, Quantity
from vgpu_api.pods import Container, Pod

Amounts = dict[str, int]


def amounts(quantities: Quantities) -> Amounts:
    return {name: quantity.of_resource(name, text) for name, text in quantities.items()}


def of_pod(pod: Pod) -> Amounts:
    spec = pod.spec
    peak: Amounts = {}
    for phase in spec.phases:
        together: Amounts = {}
        for container in phase:
            _add(together, _of_container(container, pod))
        _raise_to(peak, together)
    if spec.resources:
        peak |= _thousandths(spec.resources.requests)
    _add(peak, _thousandths(spec.overhead))
    # 0.3Gi and 0.7Gi make exactly 1Gi only if the sum is rounded, and not each part.
    totals = {name: n if name == "cpu" else -(-n // 1000) for name, n in peak.items() if n > 0}
    return totals | {"pods": 1}


def _of_container(container: Container, pod: Pod) -> Amounts:
    """During a resize, a container holds the larger of its old and its new size."""
    wanted = _thousandths(container.requests)
    resizable = container.restart_policy == "Always" or container in pod.spec.containers
    for status in pod.status.containers if resizable else ():
        if status.name == container.name and status.resources is not None:
            resize = pod.status.condition("PodResizePending")
            if resize and resize.reason == "Infeasible":
                wanted = {}
            _raise_to(wanted, _thousandths(status.resources.requests))
            _raise_to(wanted, _thousandths(status.allocated_resources))
    return wanted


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
