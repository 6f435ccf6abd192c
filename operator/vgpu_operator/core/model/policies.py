"""The limits that Kubernetes' own objects set: disruption budgets and ResourceQuotas."""

import enum
from typing import NamedTuple

from vgpu_api.k8s import selectors
from vgpu_api.k8s.selectors import Requirements
from vgpu_operator.core.model.pods import Footprint


class Pdb(NamedTuple):
    """A PodDisruptionBudget, with the number of evictions that it still allows."""

    key: str
    namespace: str
    selector: Requirements
    allowed: int


class Measure(enum.IntEnum):
    """What a key of a ResourceQuota counts. Each is summed over all of a pod's GPUs."""

    GPUS = 0
    MEMORY = 1
    PERCENT = 2
    CORES = 3

    @property
    def unit(self) -> str:
        return ("", " MiB", "% of memory", "% of compute")[self]


class Cap(NamedTuple):
    """One key of one ResourceQuota."""

    quota: str
    key: str
    measure: Measure
    scopes: Requirements
    hard: int
    used_by_others: int = 0

    def covers(self, pod: Footprint) -> bool:
        return selectors.matches(self.scopes, dict(pod.scopes))
