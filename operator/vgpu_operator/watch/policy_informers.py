"""Feeds the planner with queues, reservations, PodGroups, disruption budgets and quotas."""

import asyncio
import time
from collections.abc import Callable, Container
from typing import Any

from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.client.watching import OptionalStore, Store, Watch
from vgpu_api.k8s.policies import (
    DisruptionBudget,
    LimitRange,
    PriorityClass,
    ResourceQuota,
    VGPUQueue,
)
from vgpu_api.vgpureservations import VGPUReservation
from vgpu_operator.core.model.policies import Cap
from vgpu_operator.core.model.resizes import Limit
from vgpu_operator.parsing import conventions, groups, policies, reservations, resizes
from vgpu_operator.parsing.dialects import quota_keys
from vgpu_operator.watch.activities import Activities
from vgpu_operator.watch.event_handlers import EventHandlers
from vgpu_operator.watch.pod_groups import PodGroups

_BUDGETS = "/apis/policy/v1/poddisruptionbudgets"
_QUOTAS = "/api/v1/resourcequotas"
_LIMIT_RANGES = "/api/v1/limitranges"
_PRIORITY_CLASSES = "/apis/scheduling.k8s.io/v1/priorityclasses"
_PAUSE_PER_SECOND = 9


class PolicyInformers:
    """Watches the kinds of object that the planner takes whole, and not one by one."""

    def __init__(self, kube: Kube, handlers: EventHandlers) -> None:
        self._handlers = handlers
        self._due: set[Callable[[], None]] = set()
        self._next_at = 0.0
        self.activities = Activities(kube, handlers.planner)
        self.queues = Store(kube, paths.VGPUQUEUES, VGPUQueue, notify=self._soon(self._pass_queues))
        self.reservations = OptionalStore(
            kube,
            paths.VGPURESERVATIONS,
            VGPUReservation,
            notify=self._soon(self._pass_reservations),
        )
        self._budgets = Store(
            kube, _BUDGETS, DisruptionBudget, notify=self._soon(self._pass_budgets)
        )
        self._quotas = Store(kube, _QUOTAS, ResourceQuota, notify=self._soon(self._pass_quotas))
        self._limit_ranges = OptionalStore(
            kube, _LIMIT_RANGES, LimitRange, notify=self._soon(self._pass_limit_ranges)
        )
        self._capped: Container[str] = ()
        handlers.translated.on_change = self._translated_pods_changed
        self.classes = Store(
            kube, _PRIORITY_CLASSES, PriorityClass, notify=self._soon(self._pass_classes)
        )
        self.groups = [
            PodGroups(kube, kind, self._soon(self._pass_groups)) for kind in conventions.GROUP_KINDS
        ]
        self.watches: list[Watch[Any] | PodGroups] = [
            self.queues,
            self.reservations,
            self._budgets,
            self._quotas,
            self._limit_ranges,
            self.classes,
            *self.groups,
        ]

    def flush(self) -> None:
        began = time.monotonic()
        while self._due:
            self._due.pop()()
        self._next_at = time.monotonic() + _PAUSE_PER_SECOND * (time.monotonic() - began)

    def _soon(self, job: Callable[[], None]) -> Callable[[], None]:
        """Each job reads all the objects of a kind, so the more there are, the rarer it runs."""

        def schedule() -> None:
            if not self._due:
                asyncio.get_running_loop().call_later(self._next_at - time.monotonic(), self.flush)
            self._due.add(job)

        return schedule

    def _pass_queues(self) -> None:
        self._handlers.planner.set_queues(map(policies.queue, self.queues.items.values()))
        self.activities.queues_changed.set()

    def _pass_reservations(self) -> None:
        sources = self.reservations.items.values()
        self._handlers.planner.set_reservations(map(reservations.reservation, sources))

    def _pass_budgets(self) -> None:
        budgets = filter(None, map(policies.pdb, self._budgets.items.values()))
        self._handlers.planner.set_pdbs({budget.key: budget for budget in budgets})

    def _pass_quotas(self) -> None:
        caps: dict[str, tuple[Cap, ...]] = {}
        for _, source in sorted(self._quotas.items.items()):
            kept = self._handlers.translated.totals.get(source.metadata.namespace)
            if found := quota_keys.caps_of(source, self._handlers.dialects, kept):
                caps[source.metadata.namespace] = (*caps.get(source.metadata.namespace, ()), *found)
        self._capped = caps
        self._handlers.planner.set_caps(caps)
        self._handlers.gang_pods.set_quotas(self._quotas.items.values())

    def _pass_limit_ranges(self) -> None:
        limits: dict[str, list[Limit]] = {}
        for _, source in sorted(self._limit_ranges.items.items()):
            for limit in resizes.limits_of(source, self._handlers.dialects):
                limits.setdefault(source.metadata.namespace, []).append(limit)
        self._handlers.planner.set_limit_ranges(limits)

    def _translated_pods_changed(self, namespace: str) -> None:
        if namespace in self._capped:
            self._soon(self._pass_quotas)()

    def _pass_classes(self) -> None:
        values = {name: each.value for name, each in self.classes.items.items()}
        self._handlers.planner.set_priority_classes(values)
        self._pass_groups()

    def _pass_groups(self) -> None:
        self._handlers.planner.set_groups(
            {
                each.kind.key(source.metadata.namespace, source.metadata.name): groups.parse(
                    each.kind, source, self.classes.items, self._handlers.dialects
                )
                for each in self.groups
                for source in each.items.values()
            }
        )
