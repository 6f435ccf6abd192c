from typing import Annotated

import typer

from vgpu_cli import flags, running, slim_client


def doctor(
    probe: Annotated[
        list[str] | None,
        typer.Option(
            help="In place of the checks, run a slice pod on this node, and report what it saw.",
            metavar="NODE",
        ),
    ] = None,
    probe_sample: Annotated[
        bool, typer.Option("--probe-sample", help="Probe one node of each kind, as helm test does.")
    ] = False,
    timeout: Annotated[
        int,
        typer.Option(help="How long to wait for a probe.", metavar="SECONDS", min=1, max=3600),
    ] = 120,
    namespace: flags.Namespace = None,
    output: flags.Output = flags.Format.TEXT,
    kubeconfig: flags.Kubeconfig = None,
    context: flags.Context = None,
) -> None:
    """Check that a cluster is set up right, and give the fix for each finding."""
    if probe and not flags.split(probe):
        raise typer.BadParameter("name a node; see kubectl get vgpunodes", param_hint="--probe")
    slim_client.load()

    from vgpu_api.client.kube import Kube
    from vgpu_api.client.kubeconfig import Target
    from vgpu_cli.doctor import examination, findings
    from vgpu_cli.views import printing

    async def command() -> None:
        async with Kube.connect(Target(kubeconfig, context)) as kube:
            if probe or probe_sample:
                from vgpu_cli.doctor.probe import rounds

                report = await running.unless_interrupted(
                    rounds.run(kube, flags.split(probe), sample=probe_sample, timeout_s=timeout)
                )
            else:
                report = await examination.run(kube, namespace or kube.namespace)
        printing.show(report, output, findings.draw)
        if not report.healthy:
            raise typer.Exit(1)

    running.run(command())
