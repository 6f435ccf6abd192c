"""Refuses a gang's new pod while its gang stands back from a ResourceQuota, or another goes first.

The API server asks us before it counts the pod, so the quota is left for the gang that can use it.
"""

from collections.abc import Container

import msgspec

from vgpu_api.k8s.objects import Body
from vgpu_api.k8s.pods import Pod
from vgpu_api.quota_marks import QuotaMark
from vgpu_operator.core.quota_order.contenders import QuotaKey
from vgpu_operator.parsing import quota_usage
from vgpu_operator.watch.gang_pods import GangPods, controller_of, declared_by


class ForbiddenError(Exception):
    """A valid pod may not be created for now."""


def check(gang_pods: GangPods, schedulers: Container[str], body: Body) -> None:
    """Any thread may call this. A bare pod is never refused, since nobody would make it again."""
    if not (marked := gang_pods.marked.get(body["metadata"].get("namespace"))):
        return
    pod = msgspec.convert(body, Pod)
    if pod.spec.scheduler_name not in schedulers or not (controller := controller_of(pod)):
        return
    membership = declared_by(pod)
    gang, size = membership.gang, gang_pods.size_of(membership)

    def concerns(mark: QuotaMark) -> bool:
        is_listed = controller.uid in mark.controllers
        if not mark.goes_first:
            return is_listed and (gang, size) == (mark.declared_as, mark.declared_size)
        return is_listed or not (gang in ("", mark.declared_as) or gang_pods.has_begun(gang))

    for quota, marks in marked:
        for mark in filter(concerns, marks):
            for key, amount in quota_usage.within([quota], pod, quota_usage.by_key(pod)).items():
                if amount >= mark.keys.get(key.key, amount + 1):
                    raise ForbiddenError(_in_words(mark, key))


def _in_words(mark: QuotaMark, key: QuotaKey) -> str:
    if mark.goes_first:
        return (
            f"gang {mark.gang} goes first for {key}, so that two gangs do not each get a part; "
            "this pod can be created once that gang is complete"
        )
    return f"the pods of gang {mark.gang} are created only once they all fit. {mark.why}"
