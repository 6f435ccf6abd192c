"""What a pod takes from its node, counted as the kubelet and kube-scheduler count it."""

from vgpu_api import quantity
from vgpu_api.objects import Quantities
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
        peak |= amounts(spec.resources.requests)
    _add(peak, amounts(spec.overhead))
    peak["pods"] = 1
    return {name: amount for name, amount in peak.items() if amount > 0}


def _of_container(container: Container, pod: Pod) -> Amounts:
    """During a resize, a container holds the larger of its old and its new size."""
    wanted = amounts(container.requests)
    for status in pod.status.containers:
        if status.name == container.name and status.resources is not None:
            resize = pod.status.condition("PodResizePending")
            if resize and resize.reason == "Infeasible":
                wanted = {}
            _raise_to(wanted, amounts(status.resources.requests))
            _raise_to(wanted, amounts(status.allocated_resources))
    return wanted


def _add(total: Amounts, more: Amounts) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + amount


def _raise_to(peak: Amounts, floor: Amounts) -> None:
    for name, amount in floor.items():
        peak[name] = max(peak.get(name, 0), amount)
