from typing import Annotated

import typer

from vgpu_cli import flags, running


def explain(
    pod: Annotated[str | None, typer.Argument(help="A pod in the cluster.")] = None,
    file: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(
            "--filename", "-f", help="A manifest not yet submitted, or - for standard input."
        ),
    ] = None,
    namespace: flags.Namespace = None,
    output: flags.Output = flags.Format.TEXT,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Say where a pod would go, or why it waits. Writes nothing."""
    if (pod is None) == (file is None):
        raise typer.BadParameter("name a pod, or give -f FILE")

    from vgpu_api.kubeconfig import Target
    from vgpu_cli import manifests
    from vgpu_cli.views import printing, snapshot, verdicts

    async def command() -> None:
        target = Target(kubeconfig, context)
        drafts = manifests.pods_in(file) if file else []
        cluster = await snapshot.take(target, pod, namespace)
        if cluster.pod:
            reports = [verdicts.of_pod(cluster.intake.planner, cluster.pod)]
        else:
            reports = [verdicts.of_draft(cluster, draft) for draft in drafts]
        printing.show(reports[0] if len(reports) == 1 else reports, output, verdicts.draw)

    running.run(command())
