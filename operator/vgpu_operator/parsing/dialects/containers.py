"""Finds in whose words a container asks for GPUs, and adds our limits to say the same."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from vgpu_api import asks, names
from vgpu_api.asked import Record
from vgpu_api.errors import InvalidError
from vgpu_api.k8s import pods, quantity
from vgpu_api.k8s.objects import Body, Quantities
from vgpu_operator.parsing.authorship import Authorship
from vgpu_operator.parsing.dialects import reading, strangers
from vgpu_operator.parsing.dialects.options import DialectOptions
from vgpu_operator.parsing.dialects.reading import Dialect, Given, Limits

_SIDES = ("limits", "requests")


class Outcome(NamedTuple):
    """What became of one container."""

    dialect: str  # The one that it speaks. Empty for ours, or for none.
    foreign: Quantities
    defaults: list[str]  # Those of `foreign` that were added to it, and gave way to its own.
    keeps_an_amount: bool  # Whether some of `foreign` stay in it, above zero.


@dataclasses.dataclass
class Translator:
    """Translates the containers of one pod."""

    dialects: Sequence[Dialect]
    options: DialectOptions
    authorship: Authorship
    earlier: Record  # From an earlier call, or from the pod that this one is a copy of.
    warnings: list[str]
    annotated: Mapping[str, Limits]  # By container, a request that annotations make.
    annotations: Mapping[str, str]  # Those annotations.

    def translate(self, container: pods.Container, draft: Body) -> Outcome:
        """Changes `draft` in place."""
        try:
            return self._translate(container, draft)
        except InvalidError as error:
            raise InvalidError(f"container {container.name}: {error}") from None

    def _translate(self, container: pods.Container, draft: Body) -> Outcome:
        name, foreign = container.name, self._foreign_resources(container)
        amounts = [key for key, amount in foreign.items() if quantity.parse(amount)]
        own = {key: n for key, n in container.requests.items() if key in names.RESOURCES}
        if self.options.remove_foreign_resources:
            for side in _SIDES:
                for key in amounts:
                    draft["resources"].get(side, {}).pop(key, None)
            if own and name in self.earlier.containers:  # Since then, defaults may have come back.
                recorded = foreign | self.earlier.containers[name]
                return Outcome("", recorded, self.earlier.defaults.get(name, []), False)
        stays = bool(amounts) and not self.options.remove_foreign_resources
        written = foreign | self.annotated.get(name, {})
        if not written:
            return Outcome("", {}, [], False)
        is_edited = self._is_edited(name, foreign)
        request = [*self.annotated.get(name, ()), *amounts]
        if not is_edited:
            request += [key for key, amount in own.items() if quantity.parse(amount)]
        request = [key for key in request if self._is_the_authors(name, key)] or request
        # Zeros speak only where nothing else does, because a LimitRange can add any.
        dialect = self._speaker([key for key in request or [*written][:1] if key in written])
        if dialect:
            theirs = {k: n for k, n in written.items() if self._speaker([k]) is dialect}
            limits = dialect.limits_of(Given(theirs, self.options, self.warnings))
            if not (own and _mean_the_same(own, limits)):
                if ours := [key for key in request if key in own]:
                    raise _mixed(request[0], ours[0])
                _write(draft, dict.fromkeys(own, "0") | (limits or reading.NO_GPUS))
        defaults = [key for key in amounts if self._speaker([key]) is not dialect]
        return Outcome(dialect.name if dialect else "", foreign, defaults, stays)

    def _foreign_resources(self, container: pods.Container) -> Quantities:
        foreign = {}
        for name, amount in sorted(container.requests.items()):
            if "/" in name and self._dialect_of(name):
                foreign[name] = container.settled(name)
            elif quantity.parse(amount):
                strangers.check(name, (known for each in self.dialects for known in each.resources))
        return foreign

    def _is_the_authors(self, container: str, key: str) -> bool:
        """Whether the author wrote this resource, and it is no default of a LimitRange."""
        if key in self.annotated.get(container, ()):
            return True
        was_default = key in self.earlier.defaults.get(container, ())
        return self.authorship.wrote_limit(container, key) and not was_default

    def _is_edited(self, container: str, foreign: Quantities) -> bool:
        """Says whether its request has changed since it was translated, so our limits are stale."""
        if container in self.annotated:
            before = self.earlier.annotations
            return bool(before) and not self.annotations.items() <= before.items()
        if _numbers(foreign) == _numbers(self.earlier.containers.get(container, foreign)):
            return False
        # In a copy that has lost its foreign resources, a default is no new request.
        is_copy = self.authorship.wrote_limit(container, names.GPU)
        return not is_copy or any(self._is_the_authors(container, key) for key in foreign)

    def _dialect_of(self, resource: str) -> Dialect | None:
        usual = self.options.usual_name(resource)
        return next((each for each in self.dialects if each.has(usual)), None)

    def _speaker(self, keys: list[str]) -> Dialect | None:
        """Returns the one dialect that these keys belong to."""
        found = {self._dialect_of(key): key for key in keys}
        if len(found) > 1:
            raise _mixed(*found.values())
        return next(iter(found), None)


def _mixed(*keys: str) -> InvalidError:
    return InvalidError(f"{' and '.join(keys)} are of different projects; keep one")


def _numbers(amounts: Quantities) -> dict[str, int]:
    return {key: quantity.parse(amount) for key, amount in amounts.items()}


def _mean_the_same(own: Quantities, limits: Limits) -> bool:
    one, other = (pods.Container("", pods.Resources(limits={**each})) for each in (own, limits))
    try:
        return asks.of_container(one) == asks.of_container(other)
    except InvalidError:
        return False


def _write(container: Body, limits: Limits) -> None:
    resources = container.setdefault("resources", {})
    for side in _SIDES:
        resources[side] = resources.get(side, {}) | limits
