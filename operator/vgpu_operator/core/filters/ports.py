"""Host ports."""

from collections.abc import Iterator

from vgpu_operator.core.ledger import Ledger
from vgpu_operator.core.pods import ANY_ADDRESS, HostPort, Shape
from vgpu_operator.core.refusals import Change, Refusal, Verdict


def check(ledger: Ledger, shape: Shape) -> Iterator[Verdict]:
    for wanted in shape.footprint.ports:
        taken = ledger.nodes.only(
            booking.node
            for booking in ledger.by_port[wanted.protocol, wanted.port].values()
            if any(_clash(wanted, held) for held in booking.footprint.ports)
        )
        yield Verdict(Refusal(f"with host port {wanted.port} in use", Change.ROOM), ~taken)


def _clash(one: HostPort, other: HostPort) -> bool:
    return (one.protocol, one.port) == (other.protocol, other.port) and (
        one.address == other.address or ANY_ADDRESS in (one.address, other.address)
    )
