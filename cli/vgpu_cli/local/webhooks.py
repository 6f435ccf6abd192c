"""The chart's webhooks, for an operator that runs outside the cluster."""

from vgpu_api.k8s.objects import Body


def at_port(configuration: Body, port: int) -> Body:
    """Returns the MutatingWebhookConfiguration with this machine in place of the Service."""

    def moved(webhook: Body) -> Body:
        path = webhook["clientConfig"]["service"]["path"]
        return webhook | {"clientConfig": {"url": f"https://127.0.0.1:{port}{path}"}}

    return configuration | {"webhooks": list(map(moved, configuration["webhooks"]))}
