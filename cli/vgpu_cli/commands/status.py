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
    """Show each GPU's memory, compute, health and pods, and the tree of queues.

    With rights in one namespace only, show its pods and their queues.
    """
    slim_client.load()

    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.views import gpus, printing, snapshot, tenant
    from vgpu_cli.views.reader import Reader

    async def command() -> None:
        async with Reader.connect(Target(kubeconfig, context)) as kube:
            cluster = await snapshot.take(
                kube, namespace or kube.namespace, flags.split(scheduler_alias), will_plan=False
            )
        if nodes or all_namespaces:
            cluster.require_whole("naming a node" if nodes else "-A", "leave it out")
        if cluster.is_whole:
            only = None if all_namespaces else namespace
            printing.show(gpus.report(cluster.handlers, nodes or [], only), output, gpus.draw)
        else:
            printing.show(tenant.status(cluster), output, tenant.draw)

    running.run(command())
