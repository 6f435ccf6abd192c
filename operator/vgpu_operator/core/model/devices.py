"""The devices that other drivers publish."""

from collections.abc import Sequence
from typing import NamedTuple

from vgpu_api.errors import InvalidError
from vgpu_api.k8s.resource_claims import Attribute, Device, DeviceId
from vgpu_operator.core import pacing
from vgpu_operator.core.model import cel

NOT_LOCAL = ""  # In the place of a node's name, for the devices that several nodes can use.

_MOST_MEMOS = 64


class Offer(NamedTuple):
    """One published device."""

    id: DeviceId
    device: Device
    obstacle: str = ""  # Why we do not allocate it. It completes "a device that …".

    def attribute(self, qualified: str) -> Attribute | None:
        domain, _, name = qualified.partition("/")
        attributes = self.device.attributes
        bare = attributes.get(name) if domain == self.id.driver else None
        return attributes.get(qualified, bare)


class Offers:
    """One node's devices, which never change, and what the selectors so far have made of them."""

    def __init__(self, offers: Sequence[Offer] = (), *, is_complete: bool = True) -> None:
        self.all = offers
        self.is_complete = is_complete
        """Whether each pool that it has part of is published whole."""
        self._selected: dict[tuple[str, ...], list[Offer] | str] = {}

    def selected_by(self, selectors: tuple[str, ...]) -> list[Offer] | str:
        """Returns the error instead, where a selector fails on one of them."""
        if (selected := self._selected.get(selectors)) is None:
            selected = self._select(selectors)
            if len(self._selected) >= _MOST_MEMOS:
                self._selected = {}
            self._selected[selectors] = selected
        return selected

    def _select(self, selectors: tuple[str, ...]) -> list[Offer] | str:
        programs, selected = list(map(cel.compiled, selectors)), []
        for offer in self.all:
            pacing.checkpoint()
            try:
                if all(each.accepts(offer.id.driver, offer.device) for each in programs):
                    selected.append(offer)
            except InvalidError as error:
                return str(error)
        return selected


NO_OFFERS = Offers()
