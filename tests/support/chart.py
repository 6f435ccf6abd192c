"""Renders the Helm chart with the real helm. Run as a module, it prints manifests/vgpu.yaml."""

import asyncio
import subprocess
from pathlib import Path

import yaml

from vgpu_cli.local import programs, webhooks

REPO = Path(__file__).parents[2]
NAMESPACE = "vgpu-system"


async def helm():
    return await programs.fetch("kubernetes-helm 4.*") / "helm"


async def render(*settings, with_tests=False):
    tests = [] if with_tests else ["--skip-tests"]
    command = [await helm(), "template", "vgpu", REPO / "manifests/chart", "--namespace", NAMESPACE]
    # The plain manifests are for every version that we support, so they have no DeviceClass.
    command += ["--kube-version=1.30.0", "--set=createNamespace=true", *tests]
    flags = (each if each.startswith("--") else f"--set={each}" for each in settings)
    return subprocess.check_output([*command, *flags], text=True)


async def objects(kind, *settings, **options):
    documents = yaml.safe_load_all(await render(*settings, **options))
    return [each for each in documents if each and each["kind"] == kind]


async def webhooks_at(port, *settings):
    """The chart's webhook configuration, for an operator outside the cluster."""
    [configuration] = await objects("MutatingWebhookConfiguration", *settings)
    return webhooks.at_port(configuration, port)


def plain_objects(*kinds):
    documents = yaml.safe_load_all((REPO / "manifests/vgpu.yaml").read_text())
    return [each for each in documents if each and (not kinds or each["kind"] in kinds)]


if __name__ == "__main__":
    print("# Rendered from manifests/chart by `make manifests`. Apply crds/ first.")
    print(asyncio.run(render()), end="")
