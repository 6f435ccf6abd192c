import typer

from vgpu_cli import flags, running, slim_client


def clear_fault(
    node: flags.Node,
    gpus: flags.Gpus = None,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Put unhealthy GPUs back in service. One that still fails is taken out again."""
    slim_client.load()

    from vgpu_api import text
    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.repair import naming

    async def command() -> None:
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            vgpunode = await naming.vgpunode(kube, node)
            chosen = naming.gpus(vgpunode, flags.split(gpus))
            if not (faulty := [gpu for gpu in chosen if gpu.fault]):
                typer.echo("No fault to clear.")
                return
            # An earlier request that the agent has yet to see stays.
            unseen = {gpu.fault for gpu in vgpunode.status.gpus} & set(vgpunode.spec.cleared_faults)
            cleared = sorted(unseen | {gpu.fault for gpu in faulty})
            await kube.patch(naming.path_of(node), {"spec": {"clearedFaults": cleared}})
        for gpu in faulty:
            typer.echo(text.printable(f"Cleared {naming.title(gpu)}: {gpu.reason}"))

    running.run(command())
