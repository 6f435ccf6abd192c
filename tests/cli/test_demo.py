"""The demo, from a built wheel, outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import psutil
import pytest

from tests.support import dra
from tests.support.chart import REPO
from vgpu_cli.local import kubelet, programs

EXAMPLES = sorted(REPO.glob("manifests/examples/*"))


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
    return subprocess.check_output(
        command, cwd=scratch, env=env, text=True, stderr=subprocess.STDOUT
    )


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
    assert re.search(r"llm +0.60 +0.30 +48Gi +14.8Gi +14.8Gi +60% +22% +22% +0s +18432Mi", output)
    assert "default/notebook-2: main=1Gi: The size is in force." in output
    assert "Evicted for default/evaluation, by move" in output
    assert "[GangIncomplete]" in output
    assert "Evicted for default/worker-0 and 1 other pod, by reclaim" in output
    assert len(re.findall(r"worker-\d +1/1 +Running", output)) == 2
    assert traces_in(scratch) == []


class KeptDemo:
    """A kept demo, used with the two exports that it prints."""

    def __init__(self, output):
        self.kubeconfig = Path(re.search(r"export KUBECONFIG=(\S+)", output)[1])
        path = re.search(r"export PATH=(\S+)", output)[1].replace("$PATH:", "")
        home = self.kubeconfig.parent
        self._env = {"KUBECONFIG": self.kubeconfig, "PATH": path, "HOME": home}

    def finds(self, program):
        return shutil.which(program, path=self._env["PATH"])

    def kubectl(self, words, *more):
        command = ["kubectl", *words.split(), *more]
        return subprocess.run(command, env=self._env, capture_output=True, text=True)

    def expect(self, words, *more):
        result = self.kubectl(words, *more)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def until_done(self, name):
        """Waits as a newcomer would, for a name such as job.batch/tune."""
        conditions = {"pod": "Ready", "deployment.apps": "Available", "job.batch": "Complete"}
        if (kind := name.partition("/")[0]) not in (
            "service",
            "resourceclaimtemplate.resource.k8s.io",
        ):
            self.expect(f"wait --timeout=120s --for=condition={conditions[kind]} {name}")


@pytest.fixture(scope="module")
def kept(wheel):
    with tempfile.TemporaryDirectory() as folder:
        demo = KeptDemo(vgpu(wheel, Path(folder), "demo", "--keep"))
        try:
            yield demo
        finally:
            vgpu(wheel, Path(folder), "demo", "--stop", str(demo.kubeconfig.parent))
        assert traces_in(Path(folder)) == []


@pytest.fixture(scope="module")
def applied(kept):
    """All the examples run side by side."""
    return {file: kept.kubectl("apply -o name -f", file) for file in EXAMPLES}


def test_our_commands_work_on_a_kept_demo(wheel, scratch, kept):
    explained = vgpu(wheel, scratch, "explain", "llm", f"--kubeconfig={kept.kubeconfig}")
    assert "Bound to big" in explained
    assert kept.finds("vgpu")


def test_a_deployment_without_gpus_runs_through_kube_scheduler(kept, applied):
    kept.expect("create deployment web --image=nginx --replicas=2")
    kept.until_done("deployment.apps/web")
    schedulers = kept.expect("get pods -l app=web -o jsonpath={.items[*].spec.schedulerName}")
    assert schedulers.split() == ["default-scheduler"] * 2


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.name)
def test_each_example_runs_or_says_which_controller_it_needs(kept, applied, file):
    if file.name == "claim.yaml" and not dra.IS_SERVED:
        pytest.skip("this Kubernetes lacks resource.k8s.io/v1")
    if re.match(r"# Needs .* (operator|controller)", file.read_text()):
        assert "no matches for kind" in applied[file].stderr
        return
    assert applied[file].stdout, applied[file].stderr
    for name in applied[file].stdout.split():
        kept.until_done(name)


def test_a_hami_pod_gets_its_slice(kept, applied):
    kept.until_done("pod/hami")
    annotations = json.loads(kept.expect("get pod hami -o jsonpath={.metadata.annotations}"))
    variables = json.loads(annotations[kubelet.ENVIRONMENT])["cuda"]
    assert (variables["VGPU_MEMORY_MIB"], variables["VGPU_CORES"]) == ("3000", "30")


def test_a_missing_program_is_named_with_its_cure(wheel, scratch, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (damaged := programs.folder_of(*programs.CONTROL_PLANE)).mkdir(parents=True)
    (damaged / ".complete").touch()
    (damaged / "bin").mkdir()
    for name in "etcd", "kube-apiserver", "kube-controller-manager", "kubectl":
        (damaged / "bin" / name).touch(0o700)
    with pytest.raises(subprocess.CalledProcessError) as failure:
        vgpu(wheel, scratch, "demo")
    assert f"kube-scheduler is missing or cannot be run; delete {damaged}" in failure.value.output
    assert traces_in(scratch) == []
