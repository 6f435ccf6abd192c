from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client


def clear_fault(
    node: Annotated[str, typer.Argument(help="The node.")],
    gpus: Annotated[
        list[str] | None, typer.Argument(help="UUIDs or indexes. Default: all.")
    ] = None,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Put unhealthy GPUs back in service. One that still fails is taken out again."""
    slim_client.load()

    import urllib.parse

    from vgpu_api import text
    from vgpu_api.client import paths
    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_api.errors import InvalidError
    from vgpu_api.vgpunodes import VGPUNode

    async def command() -> None:
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            path = f"{paths.VGPUNODES}/{urllib.parse.quote(node, safe='')}"
            if (vgpunode := await kube.find(path, VGPUNode)) is None:
                raise InvalidError(f"there is no VGPUNode {node}; see kubectl get vgpunodes")
            listed = vgpunode.status.gpus
            named = {name: gpu for gpu in listed for name in (gpu.uuid.casefold(), str(gpu.index))}
            for name in gpus or ():
                if name.casefold() not in named:
                    raise InvalidError(f"{node} has no GPU {name}; see vgpu status {node}")
            chosen = [named[name.casefold()] for name in gpus] if gpus else listed
            if not (faulty := [gpu for gpu in chosen if gpu.fault]):
                typer.echo("No fault to clear.")
                return
            # An earlier request that the agent has yet to see stays.
            unseen = {gpu.fault for gpu in listed} & set(vgpunode.spec.cleared_faults)
            cleared = sorted(unseen | {gpu.fault for gpu in faulty})
            await kube.patch(path, {"spec": {"clearedFaults": cleared}})
        for gpu in faulty:
            typer.echo(text.printable(f"Cleared GPU {gpu.index} ({gpu.uuid}): {gpu.reason}"))

    running.run(command())
