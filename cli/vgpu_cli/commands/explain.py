from typing import Annotated

import typer

from vgpu_api.errors import InvalidError
from vgpu_cli import flags, running, slim_client


def explain(
    pod: Annotated[
        str | None,
        typer.Argument(help="A pod, gang/NAME, or what makes pods, as in deploy/NAME or job/NAME."),
    ] = None,
    name: Annotated[str | None, typer.Argument(help="The name, if it follows a kind.")] = None,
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
    from vgpu_cli.views import drafts, explaining, printing, snapshot, verdicts
    from vgpu_cli.views.reader import Reader

    async def command() -> None:
        written, _ = in_all(inputs := files.read(file) if file else [])
        if file and not written:
            raise InvalidError(f"{file.name} holds no Pod or pod template")
        async with Reader.connect(Target(kubeconfig, context)) as kube:
            home, subject = namespace or kube.namespace, None
            if pod:
                subject = await explaining.subject_of(kube, f"{pod}/{name}" if name else pod, home)
                home = subject.namespace
            if subject and subject.workload and all_namespaces:
                raise InvalidError("-A finds only pods and gangs; choose a namespace with -n")
            cluster = await snapshot.take(
                kube, home, flags.split(scheduler_alias), flags.dialects_in(dialects)
            )
            cluster = cluster._replace(is_for_text=output is flags.Format.TEXT)
            if all_namespaces or by_label:
                cluster.require_whole("-A" if all_namespaces else "--by-label", "leave it out")
            if subject:
                reports = await explaining.explain(
                    kube, cluster, subject, everywhere=all_namespaces
                )
            else:
                cluster.require_whole("-f", "run vgpu check, or submit it and explain its pod")
                reports = drafts.explain(cluster, written, inputs)
        if by_label:
            for report in reports:
                verdicts.count_by(report, cluster.handlers, by_label)
        printing.show(reports[0] if len(reports) == 1 else reports, output, verdicts.draw)

    running.run(command())
