"""What a check found, and how that is shown."""

import enum
from collections.abc import Iterator

import typer

from vgpu_api import text
from vgpu_api.client.failures import KubeError
from vgpu_cli.views.printing import Report

OPERATOR_LOG = "kubectl logs -n vgpu-system deploy/vgpu-operator"
AGENT_LOG = "kubectl logs -n vgpu-system -l app.kubernetes.io/component=agent --prefix"
REINSTALL = "Install the chart again, or apply manifests/vgpu.yaml."


class Level(enum.StrEnum):
    """The severity of a finding. Only an error makes the command fail."""

    OK = "ok"
    WARNING = "warning"
    ERROR = "error"


class Finding(Report):
    """One thing that a check found, with its fix and the nodes that it concerns."""

    level: Level
    message: str
    fix: str = ""
    nodes: list[str] = []
    check: str = ""


class Diagnosis(Report, kw_only=True):
    """The report of `vgpu doctor`: every finding, and whether the cluster is healthy."""

    healthy: bool
    findings: list[Finding]

    @classmethod
    def of(cls, found: list[Finding]) -> "Diagnosis":
        return cls(healthy=all(each.level is not Level.ERROR for each in found), findings=found)


def ok(message: str) -> Finding:
    return Finding(Level.OK, message)


def warning(message: str, fix: str, nodes: list[str] | None = None) -> Finding:
    return Finding(Level.WARNING, message, fix, nodes or [])


def error(message: str, fix: str, nodes: list[str] | None = None) -> Finding:
    return Finding(Level.ERROR, message, fix, nodes or [])


def cannot_check(refusal: KubeError) -> Finding:
    fixes = {403: "Run this as an administrator.", 404: "Run: kubectl apply -f crds/"}
    return error(f"Cannot check: {refusal}", fixes.get(refusal.status, "Try again."))


def draw(diagnosis: Diagnosis) -> Iterator[str]:
    colours = {Level.OK: "green", Level.WARNING: "yellow", Level.ERROR: "red"}
    for each in diagnosis.findings:
        level = typer.style(f"{each.level:8}", fg=colours[each.level])
        yield f"{level} {each.check:12} {text.printable(each.message)}"
        if each.nodes:
            yield f"{'':21} On: {text.printable(text.some(each.nodes))}"
        if each.fix:
            yield f"{'':21} Fix: {text.printable(each.fix)}"
