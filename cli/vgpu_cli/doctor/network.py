"""Whom NetworkPolicies let into a pod."""

import ipaddress
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from vgpu_api import selectors
from vgpu_api.objects import Model, Object
from vgpu_api.selectors import LabelSelector


class Client(NamedTuple):
    """A pod on the host's network has only its address."""

    address: str
    namespace: str = ""
    namespace_labels: Mapping[str, str] = {}
    labels: Mapping[str, str] = {}


class _Block(Model, frozen=True):
    cidr: str
    but: tuple[str, ...] = msgspec.field(default=(), name="except")

    def holds(self, address: str) -> bool:
        inside, *excepted = (
            ipaddress.ip_address(address) in ipaddress.ip_network(each, strict=False)
            for each in (self.cidr, *self.but)
        )
        return inside and not any(excepted)


class _Peer(Model, frozen=True):
    pod_selector: LabelSelector = LabelSelector()
    namespace_selector: LabelSelector | None = None
    ip_block: _Block | None = None

    def names(self, client: Client, own_namespace: str) -> bool:
        if self.ip_block:
            return self.ip_block.holds(client.address)
        if not client.namespace or not _selects(self.pod_selector, client.labels):
            return False
        if self.namespace_selector is None:
            return client.namespace == own_namespace
        return _selects(self.namespace_selector, client.namespace_labels)


class _Port(Model, frozen=True):
    protocol: str = "TCP"
    port: int | str | None = None
    end_port: int = 0

    def covers(self, number: int, name: str) -> bool:
        if self.protocol != "TCP":
            return False
        if isinstance(self.port, int):
            return self.port <= number <= max(self.port, self.end_port)
        return self.port in (None, name)


class _Rule(Model, frozen=True):
    ports: tuple[_Port, ...] = ()
    peers: tuple[_Peer, ...] = msgspec.field(default=(), name="from")


class _Spec(Model, frozen=True):
    pod_selector: LabelSelector = LabelSelector()
    policy_types: tuple[str, ...] = ()
    ingress: tuple[_Rule, ...] = ()


class Policy(Object, frozen=True):
    spec: _Spec = _Spec()

    def guards(self, labels: Mapping[str, str]) -> bool:
        return "Ingress" in self.spec.policy_types and _selects(self.spec.pod_selector, labels)

    def admits(self, client: Client, port: int, port_name: str) -> bool:
        return any(
            (not rule.ports or any(each.covers(port, port_name) for each in rule.ports))
            and (
                not rule.peers or any(p.names(client, self.metadata.namespace) for p in rule.peers)
            )
            for rule in self.spec.ingress
        )

    @property
    def peers(self) -> list[_Peer]:
        return [peer for rule in self.spec.ingress for peer in rule.peers]


def reaches(
    client: Client, policies: Iterable[Policy], labels: Mapping[str, str], port: int, port_name: str
) -> bool:
    """`policies` are those in the namespace of the pod that has these labels."""
    guards = [each for each in policies if each.guards(labels)]
    return not guards or any(each.admits(client, port, port_name) for each in guards)


def _selects(selector: LabelSelector, labels: Mapping[str, str]) -> bool:
    return selectors.matches(selector.requirements, labels)
