import enum
from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client


class Reader(enum.StrEnum):
    """The values of --for."""

    AWS = "aws"
    AZURE = "azure"
    GCE = "gce"
    KARPENTER = "karpenter"
    CHART = "chart"


def node_template(
    node: Annotated[str | None, typer.Argument(help="A live node of this kind.")] = None,
    model: Annotated[str, typer.Option(help="Or else the GPUs' model, such as A100-80GB.")] = "",
    count: Annotated[int, typer.Option(help="The GPUs of one node.", min=1, max=64)] = 1,
    pool: Annotated[str, typer.Option(help="The pool that a VGPUProfile gives such nodes.")] = "",
    name: Annotated[str, typer.Option(help="The template's name. Default: from the GPUs.")] = "",
    label: Annotated[
        list[str] | None,
        typer.Option(help="KEY=VALUE that such nodes have. Default: the agent's label."),
    ] = None,
    readers: Annotated[
        list[Reader] | None,
        typer.Option("--for", case_sensitive=False, help="Who reads it. Default: all."),
    ] = None,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Print what an autoscaler must be told about a kind of node."""
    slim_client.load()

    from vgpu_api import autoscaling, names
    from vgpu_api.client import paths
    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_api.errors import InvalidError
    from vgpu_api.k8s.objects import Object
    from vgpu_cli.doctor import installed
    from vgpu_cli.node_template import formats, sources
    from vgpu_cli.repair import naming

    async def command() -> None:
        if bool(node) == bool(model) or (node and (pool or count > 1)):
            raise InvalidError("name a node, or else give --model with --count and --pool")
        labels = {names.ENABLED: "true"}
        if node:
            async with Kube.connect(Target(kubeconfig, context)) as kube:
                vgpunode = await naming.vgpunode(kube, node)
                source = await kube.find(f"{paths.NODES}/{vgpunode.key}", Object) or Object()
                if agents := await installed.agents(kube):
                    labels = agents.pod_spec.get("nodeSelector", {})
            own_name = source.metadata.labels.get(autoscaling.TEMPLATE, "")
            template = sources.of_node(vgpunode, name or own_name)
        else:
            template = sources.of_model(model, count, pool, name)
        labels = sources.labels_in(flags.split(label)) or labels
        typer.echo(formats.for_readers(readers or list(Reader), template, labels), nl=False)

    running.run(command())
