"""Checks who can read /metrics: Prometheus must, and a tenant must not."""

import ipaddress
from collections.abc import AsyncIterator

from vgpu_api.client import paths
from vgpu_api.client.kube import Kube
from vgpu_api.k8s.objects import Body, Object
from vgpu_cli.doctor import installed, network
from vgpu_cli.doctor.findings import Finding, ok, warning
from vgpu_cli.doctor.network import Client, Policy

_SELECTORS = ("app.kubernetes.io/name in (prometheus,prometheus-agent,vmagent)", "app=prometheus")
_NAME = "kubernetes.io/metadata.name"
# This address is reserved for examples, so no real range holds it.
_TENANT = Client("192.0.2.1", "(any)")


async def check(kube: Kube) -> AsyncIterator[Finding]:
    if not (agents := await installed.agents(kube)):
        return
    parts = [each for each in (agents, await installed.operator(kube, agents.namespace)) if each]
    path = f"/apis/networking.k8s.io/v1/namespaces/{agents.namespace}/networkpolicies"
    policies = await kube.list(path, Policy)

    def reached_by(client: Client) -> list[bool]:
        return [network.reaches(client, policies, p.pod_labels, p.http_port, "http") for p in parts]

    if any(reached_by(_TENANT)):
        yield warning(
            "Any pod can read /metrics, which names every tenant's pods.",
            f"Set monitoring.networkPolicy=true, and see that no other NetworkPolicy in "
            f"{agents.namespace} admits every pod.",
        )
    else:
        yield ok("NetworkPolicies close /metrics to tenants.")
    shut_out: dict[str, dict[str, Client]] = {}
    for name, client in (await _prometheuses(kube)).items():
        if not all(reached_by(client)):
            shut_out.setdefault(client.namespace, {})[name] = client
    ours = next((each for each in policies if each.metadata.name == "vgpu-agent"), None)
    for namespace, clients in shut_out.items():
        yield warning(
            f"A NetworkPolicy keeps Prometheus from /metrics: {', '.join(clients)}.",
            _cure(ours, namespace, [each.address for each in clients.values()]),
        )


async def _prometheuses(kube: Kube) -> dict[str, Client]:
    namespaces = {n.key: n.metadata.labels for n in await kube.list(paths.NAMESPACES, Object)}
    found = {}
    for selector in _SELECTORS:
        running = {"labelSelector": selector, "fieldSelector": "status.phase=Running"}
        for pod in await kube.list_cached(paths.PODS, Body, running):
            metadata, address = pod["metadata"], pod["status"].get("podIP")
            if not address:
                continue
            namespace = metadata["namespace"]
            key = f"{namespace}/{metadata['name']}"
            if pod["spec"].get("hostNetwork"):
                found[key] = Client(address)
            else:
                namespace_labels = namespaces.get(namespace, {})
                found[key] = Client(address, namespace, namespace_labels, metadata["labels"])
    return found


def _cure(ours: Policy | None, namespace: str, addresses: list[str]) -> str:
    """Says how to let these scrapers in.

    A list in Helm's values replaces the old one, so the cure repeats what is allowed now.
    """
    if ours is None:
        return "Set monitoring.networkPolicy=true, and run this again."
    if namespace:
        selectors = [peer.namespace_selector for peer in ours.peers if peer.namespace_selector]
        terms = [term for selector in selectors for term in selector.requirements]
        key, allowed = "allowNamespaces", [n for t in terms if t.key == _NAME for n in t.values]
        allowed.append(namespace)
        caution = f"If it is yours, and no tenant can run pods in {namespace}"
    else:
        key, allowed = "allowCIDRs", [peer.ip_block.cidr for peer in ours.peers if peer.ip_block]
        allowed += (str(ipaddress.ip_network(each)) for each in addresses)
        caution = "It is on the host's network. If it is yours"
    setting = f"monitoring.{key}={{{','.join(dict.fromkeys(allowed))}}}"
    return f"{caution}, upgrade the chart with: --set '{setting}'"
