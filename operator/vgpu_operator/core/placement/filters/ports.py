"""Host ports."""

from collections.abc import Iterator

from vgpu_operator.core.cache.ledger import Ledger
from vgpu_operator.core.model.pods import ANY_ADDRESS, HostPort
from vgpu_operator.core.model.reasons import ClusterEvent, Reason
from vgpu_operator.core.placement.filters.protocol import Query, Verdict


def check(ledger: Ledger, query: Query) -> Iterator[Verdict]:
    for wanted in query.shape.footprint.ports:
        taken = ledger.nodes.only(
            allocation.node
            for allocation in ledger.by_port[wanted.protocol, wanted.port].values()
            if any(_clash(wanted, held) for held in allocation.footprint.ports)
        )
        yield Verdict(Reason(f"with host port {wanted.port} in use", ClusterEvent.ROOM), ~taken)


def _clash(one: HostPort, other: HostPort) -> bool:
    return (one.protocol, one.port) == (other.protocol, other.port) and (
        one.address == other.address or ANY_ADDRESS in (one.address, other.address)
    )
