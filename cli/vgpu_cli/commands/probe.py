from pathlib import Path
from typing import Annotated

import typer

from vgpu_cli.doctor.probe.trial import ATTRIBUTION_WAIT_S, Reach


def probe(
    reach: Annotated[Reach, typer.Option(help="How far to go.")],
    pod: Annotated[str, typer.Option(help="This pod's namespace/name.")],
    metrics_url: Annotated[str, typer.Option(help="The agent's /metrics.")],
    wait_seconds: Annotated[
        float, typer.Option(help="How long the agent has to attribute the memory.", min=0)
    ] = ATTRIBUTION_WAIT_S,
    report: Annotated[Path, typer.Option(help="Where to write what it saw.")] = Path(
        "/dev/termination-log"
    ),
) -> None:
    """Try this container's slice. `vgpu doctor --probe` runs this in its pod."""
    import msgspec

    from vgpu_cli.doctor.probe import inside

    seen = inside.look(reach, pod=pod, metrics_url=metrics_url, wait_s=wait_seconds)
    report.write_bytes(msgspec.json.encode(seen))
