"""How the agent was started."""

import dataclasses
from pathlib import Path

from vgpu_agent.gpus.xids import XidTable
from vgpu_agent.host import Host
from vgpu_agent.slices.injection import CdiUse
from vgpu_api.process.probes import Endpoint


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The agent's command line, parsed."""

    node_name: str
    kubelet_dir: Path
    state_dir: Path
    http: Endpoint = dataclasses.field(default_factory=Endpoint)
    simulate: str | None = None
    host: Host = dataclasses.field(default_factory=Host)
    cdi: CdiUse = CdiUse.AUTO
    has_runtime_class: bool = False
    preload: bool = True
    xids: XidTable = dataclasses.field(default_factory=XidTable)
    poll_s: float = 5
    recovery_s: float = 300
    resource_aliases: tuple[str, ...] = ()  # Other names under which other plugins offer GPUs.
