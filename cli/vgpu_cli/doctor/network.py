"""Whom NetworkPolicies let into a pod."""

import ipaddress
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import msgspec

from vgpu_api.k8s import selectors
from vgpu_api.k8s.objects import Model, Object
from vgpu_api.k8s.selectors import LabelSelector


class Client(NamedTuple):
    """A pod that opens a connection. One on the host's network is known only by its address."""

    address: str
    namespace: str = ""
    namespace_labels: Mapping[str, str] = {}
    labels: Mapping[str, str] = {}


class _Block(Model, frozen=True):
    """An `ipBlock`: a range of addresses, with exceptions."""

    cidr: str
    but: tuple[str, ...] = msgspec.field(default=(), name="except")

    def holds(self, address: str) -> bool:
        inside, *excepted = (
            ipaddress.ip_address(address) in ipaddress.ip_network(each, strict=False)
            for each in (self.cidr, *self.but)
        )
        return inside and not any(excepted)


class _Peer(Model, frozen=True):
    """An entry in a rule's `from`, which names clients by their labels or their address."""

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
    """A port, or a range of ports, that a rule opens."""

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
    """An ingress rule. Without ports it opens all of them, and without peers it admits everyone."""

    ports: tuple[_Port, ...] = ()
    peers: tuple[_Peer, ...] = msgspec.field(default=(), name="from")

    def opens(self, port: int, name: str) -> bool:
        return not self.ports or any(each.covers(port, name) for each in self.ports)

    def admits(self, client: Client, own_namespace: str) -> bool:
        return not self.peers or any(each.names(client, own_namespace) for each in self.peers)


class _Spec(Model, frozen=True):
    """A NetworkPolicy's `spec`."""

    pod_selector: LabelSelector = LabelSelector()
    policy_types: tuple[str, ...] = ()
    ingress: tuple[_Rule, ...] = ()


class Policy(Object, frozen=True):
    """A NetworkPolicy, of which only the ingress is read."""

    spec: _Spec = _Spec()

    def guards(self, labels: Mapping[str, str]) -> bool:
        return "Ingress" in self.spec.policy_types and _selects(self.spec.pod_selector, labels)

    def admits(self, client: Client, port: int, port_name: str) -> bool:
        return any(
            rule.opens(port, port_name) and rule.admits(client, self.metadata.namespace)
            for rule in self.spec.ingress
        )

    @property
    def peers(self) -> list[_Peer]:
        return [peer for rule in self.spec.ingress for peer in rule.peers]


def reaches(
    client: Client, policies: Iterable[Policy], labels: Mapping[str, str], port: int, port_name: str
) -> bool:
    """Says whether the client can connect to a port of the pod that has these labels.

    `policies` are those in that pod's namespace.
    """
    guards = [each for each in policies if each.guards(labels)]
    return not guards or any(each.admits(client, port, port_name) for each in guards)


def _selects(selector: LabelSelector, labels: Mapping[str, str]) -> bool:
    return selectors.matches(selector.requirements, labels)
