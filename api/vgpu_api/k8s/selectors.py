"""Label selectors and node selectors."""

import re
from collections.abc import Mapping

from vgpu_api.k8s.objects import Model

_INTEGER = re.compile(r"[+-]?[0-9]{1,63}")


class Requirement(Model, frozen=True):
    """One expression in a selector: a key, an operator and its values."""

    key: str
    operator: str
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """`value` is None where the label is absent."""
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None and len(self.values) == 1:
                if not (_is_int64(value) and _is_int64(self.values[0])):
                    return False
                excess = int(value) - int(self.values[0])
                return excess > 0 if self.operator == "Gt" else excess < 0
        return False


Requirements = tuple[Requirement, ...]


class LabelSelector(Model, frozen=True):
    """A selector that matches the objects whose labels meet all of its requirements."""

    match_labels: dict[str, str] = {}
    match_expressions: Requirements = ()

    @property
    def requirements(self) -> Requirements:
        return equal_to(self.match_labels) + self.match_expressions


class NodeTerm(Model, frozen=True):
    """A node selector term, which matches the nodes that meet all of its requirements."""

    match_expressions: Requirements = ()
    match_fields: Requirements = ()


class NodeSelector(Model, frozen=True):
    """A selector that matches the nodes that match any of its terms."""

    node_selector_terms: tuple[NodeTerm, ...] | None = None


def equal_to(labels: Mapping[str, str]) -> Requirements:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


def matches(requirements: Requirements, labels: Mapping[str, str]) -> bool:
    return all(requirement.accepts(labels.get(requirement.key)) for requirement in requirements)


def _is_int64(text: str) -> bool:
    return bool(_INTEGER.fullmatch(text)) and -(2**63) <= int(text) < 2**63
