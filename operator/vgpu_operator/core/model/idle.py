"""The pods that have been idle for their queue's `idleAfter`."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple


class IdlePods(NamedTuple):
    """Which pods are idle at one moment."""

    by_leaf: Mapping[str, frozenset[str]] = {}
    lineages: frozenset[str] = frozenset()


def digest(lineage: str) -> str:
    """Stands for a lineage, which may hold a pod's name, where another namespace reads it."""
    return hashlib.sha256(lineage.encode()).hexdigest()[:16]
