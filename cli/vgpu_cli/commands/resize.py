from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client


def resize(
    pod: Annotated[str, typer.Argument(help="A running pod.")],
    memory: Annotated[
        str | None, typer.Option(help="The memory wanted on each of its GPUs, such as 16Gi.")
    ] = None,
    container: Annotated[
        str | None, typer.Option("--container", "-c", help="Needed where several have slices.")
    ] = None,
    wait: Annotated[
        bool,
        typer.Option("--wait", help="Also wait for room, or for the container to free memory."),
    ] = False,
    timeout: Annotated[
        str, typer.Option(help="Stop waiting after this long. 0 means never.")
    ] = "1m",
    cores: Annotated[str | None, typer.Option(hidden=True)] = None,
    namespace: flags.Namespace = None,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Give a running container more or less GPU memory. Exits with 3 while that has to wait."""
    slim_client.load()

    from vgpu_api import resizes, text
    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli import resizing

    if cores is not None:
        running.fail(resizes.NO_COMPUTE)
    if memory is None:
        raise typer.BadParameter("give the new size, as in --memory 16Gi")

    async def command() -> None:
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            outcome = await resizing.resize(
                kube,
                *flags.pod_in(pod, namespace or kube.namespace),
                container,
                memory,
                say=lambda line: typer.echo(text.printable(line)),
                wait=wait,
                timeout_s=flags.timeout_in(timeout),
            )
        raise typer.Exit(outcome)

    running.run(command())
