"""Keeps the pods of gangs, for the namespaces in which a ResourceQuota may hold them back."""

import dataclasses
import functools
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from vgpu_api import names, quota_marks
from vgpu_api.k8s.objects import Owner
from vgpu_api.k8s.pods import Pod
from vgpu_api.k8s.policies import ResourceQuota
from vgpu_api.quota_marks import QuotaMark
from vgpu_operator.core.model.pods import Membership
from vgpu_operator.core.quota_order import contenders
from vgpu_operator.core.quota_order.contenders import Allowances, Consumer, Contender
from vgpu_operator.core.view import View
from vgpu_operator.parsing import declarations, quota_usage


@dataclasses.dataclass(frozen=True)
class GangPod:
    """A pod of a gang, as last seen. It is neither finished nor terminating."""

    source: Pod
    membership: Membership

    @functools.cached_property
    def usage(self) -> dict[str, int]:
        return quota_usage.by_key(self.source)

    @functools.cached_property
    def declared(self) -> Membership:
        return declared_by(self.source)

    @property
    def controller(self) -> Owner | None:
        return controller_of(self.source)

    @property
    def order(self) -> tuple[str, str]:
        return self.source.metadata.creation_timestamp or "", self.source.metadata.name


class Contest(NamedTuple):
    """One namespace's quotas, and the gangs that want more of them."""

    contenders: list[Contender]
    whole: Collection[str]
    allowances: Allowances


def declared_by(pod: Pod) -> Membership:
    """What the pod alone tells, since the webhook does not read a new pod's owners."""
    return declarations.membership_of(pod, strict=False)


def controller_of(pod: Pod) -> Owner | None:
    return next((each for each in pod.metadata.owner_references if each.controller), None)


class GangPods:
    """An index that costs a gang's pod one entry. All else is worked out only under a quota."""

    def __init__(self, view: View) -> None:
        self.by_uid: dict[str, GangPod] = {}
        self.quotas: Mapping[str, list[ResourceQuota]] = {}
        """By namespace."""
        self.marked: Mapping[str, list[tuple[ResourceQuota, list[QuotaMark]]]] = {}
        """By namespace. It is replaced as a whole, so any thread may read it."""
        self._view = view
        self._gangs: dict[str, dict[str, dict[str, GangPod]]] = {}

    def set_quotas(self, quotas: Iterable[ResourceQuota]) -> None:
        by_namespace: dict[str, list[ResourceQuota]] = {}
        marked: dict[str, list[tuple[ResourceQuota, list[QuotaMark]]]] = {}
        for quota in quotas:
            by_namespace.setdefault(quota.metadata.namespace, []).append(quota)
            if names.QUOTA_ORDER in quota.metadata.annotations:
                marks = quota_marks.of_quota(quota)
                marked.setdefault(quota.metadata.namespace, []).append((quota, marks))
        self.quotas, self.marked = by_namespace, marked

    def seen(self, source: Pod, membership: Membership | None) -> None:
        """`membership` is None for a pod that the planner is not given."""
        if source.spec.scheduling_gates:
            membership = declared_by(source)
        uid, namespace = source.metadata.uid, source.metadata.namespace
        self.gone(uid)
        if membership and membership.gang and not source.metadata.deletion_timestamp:
            self.by_uid[uid] = pod = GangPod(source, membership)
            self._gangs.setdefault(namespace, {}).setdefault(membership.gang, {})[uid] = pod

    def stopped_waiting(self, uid: str) -> None:
        if (pod := self.by_uid.get(uid)) and not pod.source.spec.node_name:
            self.gone(uid)

    def gone(self, uid: str) -> None:
        if (pod := self.by_uid.pop(uid, None)) is None:
            return
        namespace, gang = pod.source.metadata.namespace, pod.membership.gang
        gangs = self._gangs[namespace]
        del gangs[gang][uid]
        if not gangs[gang]:
            del gangs[gang]
        if not gangs:
            del self._gangs[namespace]

    def size_of(self, membership: Membership) -> int:
        """Any thread may ask this."""
        return self._view.size_of(membership)

    def has_begun(self, gang: str) -> bool:
        """Any thread may ask this."""
        return gang in self._view.gangs

    def of_gang(self, namespace: str, gang: str) -> list[GangPod]:
        """The oldest is first."""
        pods = self._gangs.get(namespace, {}).get(gang, {}).values()
        return sorted(pods, key=lambda pod: pod.order)

    def contests(self, also: Collection[str] = ()) -> Iterator[tuple[str, Contest]]:
        """Yields the namespaces that have a quota and an incomplete gang, and those in `also`."""
        for namespace in sorted({*also, *(self._gangs.keys() & self.quotas.keys())}):
            own = self.quotas.get(namespace, [])
            found = self._contenders(namespace, own) if own else []
            if found or namespace in also:
                whole = self._gangs.get(namespace, {}).keys() - {each.gang for each in found}
                yield namespace, Contest(found, whole, quota_usage.allowances_of(own))

    def notes(self) -> dict[str, str]:
        """What the quotas have to do with each incomplete gang, for a command that only looks."""
        return {
            each.gang: each.note(contest.allowances)
            for _, contest in self.contests()
            for each in contest.contenders
        }

    def _contenders(self, namespace: str, quotas: list[ResourceQuota]) -> list[Contender]:
        """A gang with a scheduling gate is left to whoever set that."""
        incomplete, waiting = [], []
        for gang, pods in self._gangs.get(namespace, {}).items():
            placed = self._view.gangs.get(gang, {})
            unplaced = [pod for uid, pod in pods.items() if uid not in placed]
            if any(pod.source.spec.scheduling_gates for pod in unplaced):
                continue
            if missing := self._view.missing_from(gang, unplaced):
                incomplete.append(self._contender(namespace, gang, missing, quotas))
            elif not placed:
                waiting.append(gang)
        if any(each.is_started for each in incomplete):
            return incomplete + [self._contender(namespace, gang, 0, quotas) for gang in waiting]
        return incomplete

    def _contender(
        self, namespace: str, gang: str, missing: int, quotas: list[ResourceQuota]
    ) -> Contender:
        pods = self.of_gang(namespace, gang)
        consumers = [
            Consumer(
                uid=pod.source.metadata.uid,
                gang=gang,
                usage=quota_usage.within(quotas, pod.source, pod.usage),
                controller=pod.controller,
                is_waiting=self._view.state_of(pod.source.metadata.uid) is None,
            )
            for pod in pods
        ]
        return Contender(
            gang=gang,
            declared_as=pods[0].declared.gang,
            declared_size=self.size_of(pods[0].declared),
            priority=max(map(self._view.priority_of, {pod.membership for pod in pods})),
            created=pods[0].order[0],
            missing=missing,
            pods=consumers,
            typical=contenders.typical_of(consumers),
        )
