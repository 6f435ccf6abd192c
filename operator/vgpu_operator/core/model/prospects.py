"""The pools in which a request could run, and the least that it would be charged in each."""

import functools
from collections.abc import Iterable, Mapping

from vgpu_operator.core.model.headroom import Headroom


class Prospects:
    """What is known of a request's charge before it has a place. Pods without GPUs are left out."""

    def __init__(self, kinds: Iterable[tuple[int, Mapping[str, int]]]) -> None:
        """Each kind is a number of like pods, with one pod's least charge in each of its pools."""
        self._kinds = [(count, least) for count, least in kinds if any(least.values())]

    @classmethod
    def exactly(cls, charges: Mapping[str, int]) -> "Prospects":
        return cls((1, {pool: charge}) for pool, charge in charges.items())

    @functools.cached_property
    def total(self) -> int:
        return sum(count * min(least.values()) for count, least in self._kinds)

    @functools.cached_property
    def least(self) -> dict[str, int]:
        """By pool, the smallest charge that it has there if it has any."""
        return {
            pool: self._confined_to(pool)
            or min(each[pool] for _, each in self._kinds if pool in each)
            for pool in sorted({pool for _, each in self._kinds for pool in each})
        }

    @property
    def whole(self) -> list[str]:
        """The pools that every one of its pods could use."""
        return [pool for pool in self.least if all(pool in each for _, each in self._kinds)]

    @property
    def can_span(self) -> bool:
        return len(self.least) > 1 and sum(count for count, _ in self._kinds) > 1

    def charge_in(self, pool: str) -> int:
        """The least, were all the pods that can run in this pool to do so."""
        return sum(count * least.get(pool, 0) for count, least in self._kinds)

    def only(self, pool: str) -> "Prospects":
        return Prospects.exactly({pool: self.charge_in(pool)})

    def usable(self, headroom: Headroom) -> Headroom:
        """Leaves nothing in the pools where what is left is of no use to it."""
        if not headroom.pools:
            return headroom
        return headroom.only(p for p, least in self.least.items() if least <= headroom.on(p))

    def exceed(self, headroom: Headroom | None) -> bool:
        """Whether every placement would cost too much. It can be wrong only by saying no."""
        if headroom is None or not self._kinds:
            return False
        left = {p: headroom.on(p) for p, least in self.least.items() if least <= headroom.on(p)}
        most = min(headroom.total, sum(left.values()))
        for count, least in self._kinds:
            if not (options := [charge for p, charge in least.items() if charge <= left.get(p, 0)]):
                return True
            most -= count * min(options)
        return most < 0

    def _confined_to(self, pool: str) -> int:
        return sum(count * least[pool] for count, least in self._kinds if least.keys() == {pool})
