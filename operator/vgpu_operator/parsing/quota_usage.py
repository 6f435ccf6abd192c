"""What a pod uses of its namespace's ResourceQuotas, as the API server counts it."""

from collections.abc import Iterable

import msgspec

from vgpu_api.k8s import quantity, requests, selectors
from vgpu_api.k8s.objects import Quantity
from vgpu_api.k8s.pods import Container, Pod, PodStatus, Resources
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_operator.core.quota_order.contenders import Allowance, Allowances, Amounts, QuotaKey
from vgpu_operator.parsing import pods as parse_pods

_COMPUTE = frozenset(["cpu", "memory", "limits.cpu", "limits.memory"])
_WITH_LIMITS = ("cpu", "memory", "ephemeral-storage")


def allowances_of(quotas: Iterable[ResourceQuota]) -> Allowances:
    """Leaves out the keys that the quota controller has not counted yet."""
    allowances = {}
    for quota in quotas:
        for key in quota.spec.hard.keys() & quota.status.used.keys():
            hard, used = _amount(key, quota.spec.hard[key]), _amount(key, quota.status.used[key])
            allowances[QuotaKey(quota.metadata.name, key)] = Allowance(hard, hard - used)
    return allowances


def by_key(pod: Pod) -> dict[str, int]:
    """What it uses of each key that a quota could have."""
    usage = {"pods": 1, "count/pods": 1}
    for name, amount in requests.of_pod(pod).items():
        usage[f"requests.{name}"] = amount
        if "/" not in name:
            usage[name] = amount
    limits = requests.of_pod(_with_limits_as_requests(pod))
    return usage | {f"limits.{name}": limits[name] for name in _WITH_LIMITS if name in limits}


def within(quotas: Iterable[ResourceQuota], pod: Pod, usage: dict[str, int]) -> Amounts:
    """The part of its `usage` that these quotas count."""
    if not pod.status.qos_class and _COMPUTE.isdisjoint(usage):  # A new pod has no class yet.
        pod = msgspec.structs.replace(pod, status=PodStatus(qos_class="BestEffort"))
    scopes = dict(parse_pods.quota_scopes(pod))
    return {
        QuotaKey(quota.metadata.name, key): usage[key]
        for quota in quotas
        if selectors.matches(quota.spec.requirements, scopes)
        for key in quota.spec.hard
        if key in usage and key in quota.status.used
    }


def _amount(key: str, text: Quantity) -> int:
    return quantity.of_resource(key.removeprefix("requests.").removeprefix("limits."), text)


def _with_limits_as_requests(pod: Pod) -> Pod:
    def of(containers: tuple[Container, ...]) -> tuple[Container, ...]:
        return tuple(
            msgspec.structs.replace(each, resources=Resources(each.resources.limits))
            for each in containers
        )

    spec = msgspec.structs.replace(
        pod.spec,
        containers=of(pod.spec.containers),
        init_containers=of(pod.spec.init_containers),
        resources=pod.spec.resources and Resources(pod.spec.resources.limits),
    )
    return msgspec.structs.replace(pod, spec=spec, status=PodStatus())
