"""Renders the Helm chart with the real helm. Run as a module, it prints manifests/vgpu.yaml."""

import asyncio
import subprocess
from pathlib import Path

import yaml

from vgpu_cli.local import programs

REPO = Path(__file__).parents[2]
NAMESPACE = "vgpu-system"


async def render(*settings):
    helm = await programs.fetch("kubernetes-helm 4.*") / "helm"
    command = [helm, "template", "vgpu", REPO / "manifests/chart", "--namespace", NAMESPACE]
    command += ["--kube-version=1.34.0", "--set=createNamespace=true"]
    return subprocess.check_output([*command, *(f"--set={each}" for each in settings)], text=True)


def plain_objects(*kinds):
    documents = yaml.safe_load_all((REPO / "manifests/vgpu.yaml").read_text())
    return [each for each in documents if each and (not kinds or each["kind"] in kinds)]


if __name__ == "__main__":
    print("# Rendered from manifests/chart by `make manifests`. Apply crds/ first.")
    print(asyncio.run(render()), end="")
