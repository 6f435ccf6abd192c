"""Limits the lengths of a pod's lists.

The API server takes any length, but each entry costs the planner time that other pods need.
"""

from collections.abc import Iterator

from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.pods import Pod

MOST_POD_TERMS = 32
MOST_CLAIMS = 32


def check(pod: Pod) -> None:
    for what, count, most in _counts_in(pod):
        if count > most:
            raise InvalidError(f"it has {count} {what}; keep {most} at most")


def _counts_in(pod: Pod) -> Iterator[tuple[str, int, int]]:
    spec, containers = pod.spec, pod.spec.all_containers
    keys = [*pod.metadata.annotations, *pod.metadata.labels]
    yield "labels", len(pod.metadata.labels), 1024
    yield f"{names.PREFIX} keys", sum(key.casefold().startswith(names.PREFIX) for key in keys), 64
    yield "kinds of resource", len({name for each in containers for name in each.requests}), 64
    yield "host ports", sum(bool(p.host_port) for each in containers for p in each.ports), 2048
    yield "tolerations", len(spec.tolerations), 256
    yield "volumes", len(spec.volumes), 1024
    yield "resource claims", len(spec.resource_claims), MOST_CLAIMS

    nodes = spec.affinity.node_affinity
    required = (nodes.required and nodes.required.node_selector_terms) or ()
    node_terms = [*required, *(each.preference for each in nodes.preferred)]
    rules = sum(len(term.match_expressions + term.match_fields) or 1 for term in node_terms)
    yield "requirements in its node selector and affinity", rules + len(spec.node_selector), 1024

    terms, spreads = spec.affinity.pod_terms, spec.topology_spread_constraints
    yield "pod affinity terms and spread constraints", len(terms + spreads), MOST_POD_TERMS
    selectors = [each.label_selector for each in terms + spreads]
    selectors += [term.namespace_selector for term in terms]
    rules = sum(len(each.match_labels) + len(each.match_expressions) for each in selectors if each)
    rules += sum(len(each.match_label_keys) for each in spreads)
    yield "requirements in its pod affinity and spread", rules, 128
