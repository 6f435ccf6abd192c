"""Sums up the foreign resources that translated pods keep.

A ResourceQuota's `status.used` counts those beside the old stack's pods. The planner counts the
same pods by their slices, so their part has to be taken out.
"""

import collections
from collections.abc import Callable
from typing import NamedTuple

from vgpu_api import asked
from vgpu_api.k8s import pods, requests
from vgpu_api.k8s.requests import Amounts
from vgpu_operator.parsing import pods as parse_pods

Scopes = tuple[tuple[str, str], ...]


class _Kept(NamedTuple):
    """One pod's foreign resources, and what decides which quotas count them."""

    namespace: str
    scopes: Scopes
    amounts: Amounts


class TranslatedPods:
    """The foreign resources of our pods, waiting or bound."""

    def __init__(self) -> None:
        self.on_change: Callable[[str], object] = lambda namespace: None
        self.totals: dict[str, collections.Counter[tuple[Scopes, str]]] = {}
        """By namespace, and then by scopes and resource."""
        self._pods: dict[str, _Kept] = {}

    def seen(self, pod: pods.Pod) -> None:
        if pod.metadata.uid not in self._pods and (foreign := asked.foreign_resources(pod)):
            amounts = {name: n for name, n in requests.of_pod(pod).items() if name in foreign}
            kept = _Kept(pod.metadata.namespace, parse_pods.quota_scopes(pod), amounts)
            self._pods[pod.metadata.uid] = kept
            self._add(kept, 1)

    def gone(self, uid: str) -> None:
        if kept := self._pods.pop(uid, None):
            self._add(kept, -1)

    def keep_only(self, exists: Callable[[str], bool]) -> None:
        for uid in [uid for uid in self._pods if not exists(uid)]:
            self.gone(uid)

    def _add(self, kept: _Kept, sign: int) -> None:
        totals = self.totals.pop(kept.namespace, collections.Counter())
        totals.update({(kept.scopes, name): sign * n for name, n in kept.amounts.items()})
        if totals := +totals:
            self.totals[kept.namespace] = totals
        self.on_change(kept.namespace)
