"""Smooths the memory held outside any slice, so that what can be booked does not flap."""

import collections
from collections.abc import Mapping

_REMEMBERED_POLLS = 12
_LEAST_CHANGE_MIB = 128


class ForeignMemory:
    """The foreign memory of each GPU. It rises once two polls agree, and falls after a while."""

    def __init__(self) -> None:
        self.mib: dict[str, int] = {}
        self._latest: dict[str, int] = {}
        self._agreed: dict[str, collections.deque[int]] = {}

    def observe(self, sample: Mapping[str, int]) -> None:
        for gpu, mib in sample.items():
            agreed = self._agreed.setdefault(gpu, collections.deque(maxlen=_REMEMBERED_POLLS))
            agreed.append(min(mib, self._latest.get(gpu, mib)))
            self._latest[gpu] = mib
            peak = max(agreed)
            if peak == 0 or abs(peak - self.mib.get(gpu, 0)) >= _LEAST_CHANGE_MIB:
                self.mib[gpu] = peak
