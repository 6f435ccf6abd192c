"""The two device nodes by which the driver lets a container use one MIG instance."""

import functools
from typing import NamedTuple

from vgpu_agent.gpus.cards import Card
from vgpu_agent.host import Host


class Capability(NamedTuple):
    """One such device node. Its file need not exist on the host."""

    major: int
    minor: int

    @property
    def name(self) -> str:
        """Its path below /dev."""
        return f"nvidia-caps/nvidia-cap{self.minor}"


def of(card: Card, host: Host) -> list[Capability]:
    """Empty for an ordinary GPU, and where the driver does not name both."""
    if card.ids is None:
        return []
    folder = f"gpu{card.minor}/gi{card.ids.gpu_instance}"
    wanted = f"{folder}/access", f"{folder}/ci{card.ids.compute_instance}/access"
    try:
        minors = _minors(host)
        majors = {name: number for number, name in _pairs(host, "devices")}
        return [Capability(int(majors["nvidia-caps"]), int(minors[each])) for each in wanted]
    except (OSError, KeyError, ValueError):
        return []


@functools.cache
def _minors(host: Host) -> dict[str, str]:
    """The driver lists every instance that could ever exist, in thousands of lines."""
    return dict(_pairs(host, "driver/nvidia-caps/mig-minors"))


def _pairs(host: Host, name: str) -> list[tuple[str, str]]:
    lines = map(str.split, (host.proc / name).read_text().splitlines())
    return [(words[0], words[1]) for words in lines if len(words) == 2]
