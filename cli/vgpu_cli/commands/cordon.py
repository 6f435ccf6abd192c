"""`vgpu cordon`, `uncordon` and `drain`."""

import functools
from typing import Annotated

import typer

from vgpu_api import text
from vgpu_cli import flags, running, slim_client

DryRun = Annotated[bool, typer.Option("--dry-run", help="Only print what would happen.")]


def cordon(
    node: flags.Node,
    gpus: flags.Gpus = None,
    dry_run: DryRun = False,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Keep new slices off GPUs. Their pods stay."""
    slim_client.load()

    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.repair import cordons

    async def command() -> None:
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            say = functools.partial(_say, dry_run)
            await cordons.cordon(kube, node, flags.split(gpus), say, dry_run=dry_run)

    running.run(command())


def uncordon(
    node: flags.Node,
    gpus: flags.Gpus = None,
    dry_run: DryRun = False,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Let cordoned GPUs take slices again."""
    slim_client.load()

    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.repair import cordons

    async def command() -> None:
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            say = functools.partial(_say, dry_run)
            await cordons.uncordon(kube, node, flags.split(gpus), say, dry_run=dry_run)

    running.run(command())


def drain(
    node: flags.Node,
    gpus: flags.Gpus = None,
    force: Annotated[
        bool, typer.Option("--force", help="Also evict pods that have no controller.")
    ] = False,
    delete_emptydir_data: Annotated[
        bool, typer.Option("--delete-emptydir-data", help="Also evict pods that have an emptyDir.")
    ] = False,
    timeout: Annotated[
        str, typer.Option(help="Give up after this long, such as 90s or 5m. 0 means never.")
    ] = "0",
    dry_run: DryRun = False,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Cordon GPUs, evict their pods within their disruption budgets, and wait until they go."""
    slim_client.load()

    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.repair import cordons
    from vgpu_cli.repair.drain import Drain

    async def command() -> None:
        timeout_s = flags.timeout_in(timeout)
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            say = functools.partial(_say, dry_run)
            draining = Drain(
                kube=kube,
                node=node,
                gpus=await cordons.cordon(kube, node, flags.split(gpus), say, dry_run=dry_run),
                force=force,
                delete_emptydir_data=delete_emptydir_data,
                say=say,
            )
            await (draining.rehearse() if dry_run else draining.run(timeout_s))

    running.run(command())


def _say(dry_run: bool, line: str) -> None:
    typer.echo(text.printable(line) + (" (dry run)" if dry_run else ""))
