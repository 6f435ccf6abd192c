from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client


def status(
    nodes: Annotated[list[str] | None, typer.Argument(help="Only these nodes.")] = None,
    namespace: flags.Namespace = None,
    all_namespaces: Annotated[
        bool,
        typer.Option("--all-namespaces", "-A", help="Name every namespace's pods (the default)."),
    ] = False,
    scheduler_alias: flags.Aliases = None,
    output: flags.Output = flags.Format.TEXT,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Show each GPU's memory, compute, health and pods, and the tree of queues."""
    slim_client.load()

    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.views import gpus, printing, snapshot

    async def command() -> None:
        cluster = await snapshot.take(
            Target(kubeconfig, context), aliases=flags.split(scheduler_alias)
        )
        report = gpus.report(cluster.handlers, nodes or [], None if all_namespaces else namespace)
        printing.show(report, output, gpus.draw)

    running.run(command())
