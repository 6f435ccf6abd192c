import enum
import re
from pathlib import Path, PurePosixPath
from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client
from vgpu_cli.flags import setting


class Cdi(enum.StrEnum):
    """The values of --cdi."""

    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


def agent(
    node_name: Annotated[str, setting("--node-name", "The Node that this agent serves.")],
    kubelet_dir: Annotated[Path, setting("--kubelet-dir", "The kubelet's --root-dir.")] = Path(
        "/var/lib/kubelet"
    ),
    state_dir: Annotated[
        Path, setting("--state-dir", "Holds what must outlive a restart. Same path as on the host.")
    ] = Path("/var/lib/vgpu"),
    simulate: Annotated[
        str | None,
        setting(
            "--simulate", "Simulate GPUs: a list like 8xA100-80GB, or a YAML file.", metavar="SPEC"
        ),
    ] = None,
    host_root: Annotated[Path, setting("--host-root", "Where the host's / is mounted.")] = Path(
        "/"
    ),
    proc_root: Annotated[
        Path, setting("--proc-root", "Where the host's /proc is, to tell whose a process is.")
    ] = Path("/proc"),
    driver_root: Annotated[
        str | None,
        setting("--driver-root", "Where the driver is on the host.", show_default="search for it"),
    ] = None,
    cdi: Annotated[
        Cdi, setting("--cdi", "Hand over by CDI where a spec exists. auto excepts containerd 1.")
    ] = Cdi.AUTO,
    has_runtime_class: Annotated[
        bool,
        setting(
            "--has-runtime-class",
            "Slice pods name NVIDIA's runtime, so it need not be the default.",
        ),
    ] = False,
    preload: Annotated[
        bool, setting("--preload/--no-preload", "Cap slices with HAMi-core's library.")
    ] = True,
    ignore_xids: Annotated[
        str, setting("--ignore-xids", "More XIDs that are harmless, as 48,63.")
    ] = "",
    fatal_xids: Annotated[
        str, setting("--fatal-xids", "More XIDs that take a GPU out of service.")
    ] = "",
    poll_seconds: Annotated[
        float, setting("--poll-seconds", "How often health and usage are read.", min=0.1, max=10)
    ] = 5,
    recovery_seconds: Annotated[
        float,
        setting("--recovery-seconds", "How long a GPU must be quiet before it returns.", min=0),
    ] = 300,
    rival_resource: Annotated[
        list[str] | None,
        setting("--rival-resource", "A renamed resource by which another plugin offers GPUs."),
    ] = None,
    http_port: flags.HttpPort = None,
    host: flags.Host = None,
    log_format: flags.LogFormatFlag = flags.LogFormat.TEXT,
    log_level: flags.LogLevelFlag = flags.LogLevel.INFO,
) -> None:
    """Run the node agent, which hands slices to containers and watches the GPUs."""
    slim_client.load()

    from vgpu_agent import main
    from vgpu_agent.gpus.xids import XidTable
    from vgpu_agent.host import Host
    from vgpu_agent.options import Options
    from vgpu_agent.slices.injection import CdiUse
    from vgpu_api.process import logs
    from vgpu_api.process.probes import Endpoint

    if not re.fullmatch(r"[a-z0-9.-]{1,253}", node_name):
        raise typer.BadParameter("write it as kubectl get nodes does", param_hint="--node-name")
    logs.configure(as_json=log_format is flags.LogFormat.JSON, level=log_level)
    options = Options(
        node_name=node_name,
        kubelet_dir=kubelet_dir.absolute(),
        state_dir=state_dir.absolute(),
        http=Endpoint(host, http_port),
        simulate=simulate or None,
        host=Host(host_root, PurePosixPath("/", driver_root) if driver_root else None, proc_root),
        cdi=CdiUse(cdi),
        has_runtime_class=has_runtime_class,
        preload=preload,
        xids=XidTable(_numbers(ignore_xids, "--ignore-xids"), _numbers(fatal_xids, "--fatal-xids")),
        poll_s=poll_seconds,
        recovery_s=recovery_seconds,
        resource_aliases=flags.split(rival_resource),
    )
    running.run(main.run(options))


def _numbers(listed: str, flag: str) -> frozenset[int]:
    try:
        return frozenset(map(int, re.findall(r"[^,;\s]+", listed)))
    except ValueError:
        raise typer.BadParameter("write numbers, as in 48,63", param_hint=flag) from None
