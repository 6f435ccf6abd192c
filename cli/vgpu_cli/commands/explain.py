from typing import Annotated

import typer

from vgpu_api.errors import InvalidError
from vgpu_cli import flags, running, slim_client


def explain(
    pod: Annotated[str | None, typer.Argument(help="A pod in the cluster, or gang/NAME.")] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(
            "--filename", "-f", help="A manifest not yet submitted, or - for standard input."
        ),
    ] = None,
    by_label: Annotated[
        str | None, typer.Option(help="Count the verdicts by this node label.")
    ] = None,
    scheduler_alias: flags.Aliases = None,
    dialects: flags.Dialects = "",
    namespace: flags.Namespace = None,
    all_namespaces: Annotated[
        bool, typer.Option("--all-namespaces", "-A", help="Look for the pod in every namespace.")
    ] = False,
    output: flags.Output = flags.Format.TEXT,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Say where a pod would go, or why it waits. Writes nothing."""
    if (pod is None) == (file is None):
        raise typer.BadParameter("name a pod, or give -f FILE")

    slim_client.load()

    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.check import files
    from vgpu_cli.check.drafts import in_all
    from vgpu_cli.views import drafts, printing, snapshot, verdicts

    async def command() -> None:
        target = Target(kubeconfig, context)
        written, _ = in_all(files.read(file) if file else [])
        if file and not written:
            raise InvalidError(f"{file.name} holds no Pod or pod template")
        cluster = await snapshot.take(
            target, namespace, flags.split(scheduler_alias), flags.dialects_in(dialects)
        )
        if pod:
            found = await snapshot.read_pods(target, cluster, pod, everywhere=all_namespaces)
            reports = [verdicts.of_pod(cluster.handlers, each) for each in found]
        else:
            reports = drafts.explain(cluster, written)
        if by_label:
            for report in reports:
                verdicts.count_by(report, cluster.handlers, by_label)
        printing.show(reports[0] if len(reports) == 1 else reports, output, verdicts.draw)

    running.run(command())
