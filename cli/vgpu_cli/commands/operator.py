import datetime
from typing import Annotated

from vgpu_cli import flags, running
from vgpu_cli.flags import setting


def operator(
    kube_qps: Annotated[
        float, setting("--kube-qps", "The most writes a second. Binds go first.", min=0.1)
    ] = 5000,
    kube_burst: Annotated[
        int | None,
        setting("--kube-burst", "The most writes at once.", min=1, show_default="--kube-qps"),
    ] = None,
    http_port: flags.HttpPort = None,
    webhook_port: Annotated[
        int | None, setting("--webhook-port", "Serve the admission webhook here.", min=1, max=65535)
    ] = None,
    certificate_seconds: Annotated[
        int,
        setting(
            "--certificate-seconds",
            "Replace the webhook's certificate this often.",
            min=1,
            max=10**9,
            show_default="90 days",
        ),
    ] = 90 * 86400,
    runtime_class: Annotated[
        str, setting("--runtime-class", "Give this RuntimeClass to slice pods that name none.")
    ] = "",
    tolerate: Annotated[
        list[str] | None, setting("--tolerate", "Let slice pods onto nodes with this taint key.")
    ] = None,
    gpu_operator: Annotated[
        bool,
        setting(
            "--gpu-operator", "Let NVIDIA's GPU Operator evict slice pods to upgrade a driver."
        ),
    ] = False,
    scheduler_alias: flags.Aliases = None,
    dialects: flags.Dialects = "",
    autoscaling: Annotated[
        str,
        setting(
            "--autoscaling",
            "The nodes that an autoscaler can add, as the chart's value. See vgpu node-template.",
            metavar="YAML",
        ),
    ] = "",
    host: flags.Host = None,
    log_format: flags.LogFormatFlag = flags.LogFormat.TEXT,
    log_level: flags.LogLevelFlag = flags.LogLevel.INFO,
) -> None:
    """Run the operator, which binds pods to nodes and GPUs."""
    from vgpu_api.process import logs
    from vgpu_api.process.probes import Endpoint
    from vgpu_operator import main
    from vgpu_operator.webhook.trust import WebhookOptions

    logs.configure(as_json=log_format is flags.LogFormat.JSON, level=log_level)
    rotation = datetime.timedelta(seconds=certificate_seconds)
    webhook = WebhookOptions(
        Endpoint(host, webhook_port), rotation, runtime_class, flags.split(tolerate), gpu_operator
    )
    options = main.Options(
        qps=kube_qps,
        burst=kube_burst or max(1, int(kube_qps)),
        aliases=flags.split(scheduler_alias),
        dialects=flags.dialects_in(dialects),
        autoscaling=flags.autoscaling_in(autoscaling),
        http=Endpoint(host, http_port),
        webhook=webhook if webhook_port else None,
    )
    running.run(main.run(options))
