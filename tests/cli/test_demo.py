"""The demo, from a built wheel, outside the checkout."""

import os
import re
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support.chart import REPO


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "-o", folder, REPO], check=True
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as built:
        built.extractall(folder / "installed")
    return folder / "installed"


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def vgpu(wheel, scratch, *arguments):
    env = os.environ | {"PYTHONPATH": str(wheel), "TMPDIR": str(scratch)}
    command = [sys.executable, "-m", "vgpu_cli", *arguments]
    return subprocess.check_output(command, cwd=scratch, env=env, text=True)


def traces_in(scratch):
    def uses_it(process):
        return (process.info["environ"] or {}).get("TMPDIR") == str(scratch)

    return [*scratch.iterdir(), *filter(uses_it, psutil.process_iter(["environ"]))]


def test_the_wheel_holds_every_package_and_the_crds(wheel):
    packages = {"vgpu_agent", "vgpu_api", "vgpu_cli", "vgpu_crds", "vgpu_operator", "vgpu_protos"}
    assert {each.name for each in wheel.iterdir() if "dist-info" not in each.name} == packages
    assert "kubectl-vgpu" in next(wheel.glob("*.dist-info/entry_points.txt")).read_text()


def test_the_demo_shows_sharing_and_a_waiting_pod_and_leaves_nothing(wheel, scratch):
    output = vgpu(wheel, scratch, "demo")
    assert len(re.findall(r"True .*\(simulated\) .* watchdog", output)) == 3
    assert "default/llm (49152 MiB, 60%)" in output
    assert "VGPU_MEMORY_MIB=49152" in output
    assert "Does not fit now: 3 nodes without enough GPU room (wants 61440 MiB" in output
    assert "[GangIncomplete]" in output
    assert "Evicted for default/worker-0 and 1 other pod, by reclaim" in output
    assert len(re.findall(r"worker-\d +1/1 +Running", output)) == 2
    assert traces_in(scratch) == []


def test_a_kept_demo_runs_until_it_is_stopped(wheel, scratch):
    kubeconfig = Path(re.search(r"KUBECONFIG=(\S+)", vgpu(wheel, scratch, "demo", "--keep"))[1])
    try:
        assert "Bound to big" in vgpu(
            wheel, scratch, "explain", "llm", f"--kubeconfig={kubeconfig}"
        )
    finally:
        vgpu(wheel, scratch, "demo", "--stop", str(kubeconfig.parent))
    assert traces_in(scratch) == []
