import enum
from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client


class Grouping(enum.StrEnum):
    """The values of --by."""

    POD = "pod"
    NAMESPACE = "namespace"
    QUEUE = "queue"


def top(
    by: Annotated[
        Grouping, typer.Option(case_sensitive=False, help="What each row is for.")
    ] = Grouping.POD,
    idle_after: Annotated[
        str,
        typer.Option(metavar="DURATION", help="All of a pod that is idle for this long is spare."),
    ] = "30m",
    namespace: flags.Namespace = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Show every namespace (the default).")
    ] = False,
    output: flags.Output = flags.Format.TEXT,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Show what pods have booked and what they use, the most wasteful first."""
    slim_client.load()

    from vgpu_api.client.kubeconfig import Target
    from vgpu_api.k8s import duration
    from vgpu_cli.top import reading, report, table
    from vgpu_cli.views import printing

    async def command() -> None:
        idle_after_s = duration.seconds(idle_after, "--idle-after")
        target = Target(kubeconfig, context)
        cluster = await reading.read(target, namespace, everywhere=all_namespaces)
        printing.show(report.of(cluster, by, idle_after_s), output, table.draw)

    running.run(command())
