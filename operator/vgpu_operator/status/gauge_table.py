"""Gauges in Prometheus's text format. prometheus_client needs seconds for a large cluster's."""

from collections.abc import Iterator, Sequence


class GaugeTable:
    """Gauges that have the same labels. Each keyword is a name after `vgpu_`, with its help."""

    def __init__(self, labels: Sequence[str], **gauges: str) -> None:
        self._labels = "{{" + ",".join(f'{label}="{{}}"' for label in labels) + "}}"
        self._lines = {
            f"vgpu_{name}": [f"# HELP vgpu_{name} {text}\n# TYPE vgpu_{name} gauge\n"]
            for name, text in gauges.items()
        }

    def add(self, labels: Sequence[str], *values: float | None) -> None:
        """One value for each gauge. None leaves that gauge out."""
        written = self._labels.format(*map(_escaped, labels))
        for (name, lines), value in zip(self._lines.items(), values, strict=True):
            if value is not None:
                lines.append(f"{name}{written} {value}\n")

    def families(self) -> Iterator[bytes]:
        return ("".join(lines).encode() for lines in self._lines.values())


def _escaped(value: str) -> str:
    return value.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
