"""Flags that several commands share."""

import enum
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from vgpu_api.errors import InvalidError

if TYPE_CHECKING:
    from vgpu_api.autoscaling import Autoscaling
    from vgpu_operator.parsing.dialects.options import DialectOptions

T = TypeVar("T")


def setting(flag: str, description: str, **more: Any) -> Any:
    """Declares a flag of the operator or the agent, with its environment variable."""
    variable = "VGPU_" + flag.partition("/")[0].removeprefix("--").replace("-", "_").upper()
    return typer.Option(flag, envvar=variable, help=description, case_sensitive=False, **more)


def _node_in(given: str) -> str:
    """Takes node/NAME as kubectl does, and what `kubectl get vgpunodes -o name` prints."""
    kind, _, name = given.rpartition("/")
    kinds = "no", "node", "nodes", "vgpunode", "vgpunodes"
    return name if kind.lower().removesuffix(".vgpu.io") in kinds else given


class LogFormat(enum.StrEnum):
    """The values of --log-format."""

    TEXT = "text"
    JSON = "json"


class LogLevel(enum.StrEnum):
    """The values of --log-level."""

    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class Format(enum.StrEnum):
    """The values of --output."""

    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


HttpPort = Annotated[
    int | None,
    setting("--http-port", "Serve /metrics, /healthz and /readyz here.", min=1, max=65535),
]
Host = Annotated[str | None, setting("--host", "Listen on this address only, rather than on all.")]
LogFormatFlag = Annotated[LogFormat, setting("--log-format", "How each line is written.")]
LogLevelFlag = Annotated[LogLevel, setting("--log-level", "The least that is logged.")]

Node = Annotated[str, typer.Argument(help="The node.", callback=_node_in)]
Gpus = Annotated[list[str] | None, typer.Argument(help="UUIDs or indexes. Default: all.")]
Kubeconfig = Annotated[str | None, typer.Option(help="The kubeconfig file, as for kubectl.")]
Context = Annotated[str | None, typer.Option(help="The kubeconfig's context, as for kubectl.")]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="As for kubectl.")]
Output = Annotated[Format, typer.Option("--output", "-o", case_sensitive=False, help="The format.")]
Aliases = Annotated[
    list[str] | None,
    setting(
        "--scheduler-alias", "Also place pods with this schedulerName. That scheduler must not run."
    ),
]


Dialects = Annotated[
    str,
    setting(
        "--dialects",
        "Other projects' settings, as the chart's value: '{volcanoMemoryFactor: 10}'.",
        metavar="YAML",
    ),
]


def split(values: list[str] | None) -> tuple[str, ...]:
    return tuple(name for value in values or () for name in value.replace(",", " ").split())


def timeout_in(text: str) -> float | None:
    """`doctor --timeout` takes plain seconds, so that is understood too. Zero means never."""
    from vgpu_api.k8s import duration

    return duration.seconds(f"{text}s" if text.isdecimal() else text, "--timeout") or None


def pod_in(given: str, namespace: str) -> tuple[str, str]:
    """Takes pod/NAME as kubectl does, and NAMESPACE/NAME as our log writes it."""
    prefix, _, name = given.rpartition("/")
    return namespace if prefix in ("", "po", "pod", "pods") else prefix, name


def dialects_in(text: str) -> "DialectOptions":
    from vgpu_operator.parsing.dialects import options

    return _parsed(options.parse, text)


def autoscaling_in(text: str) -> "Autoscaling":
    from vgpu_api import autoscaling

    return _parsed(autoscaling.parse, text)


def _parsed(parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except InvalidError as error:
        raise typer.BadParameter(str(error)) from None
