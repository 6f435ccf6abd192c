"""Generated files are current, and the CRDs teach."""

import os
import subprocess
import sys

import pytest
import yaml

from tests.support import chart
from tests.support.chart import REPO


def test_the_operator_folder_would_not_shadow_the_standard_library():
    assert not (REPO / "operator/__init__.py").exists()


async def test_the_plain_file_is_the_rendered_chart():
    rendered = [each for each in yaml.safe_load_all(await chart.render()) if each]
    assert chart.plain_objects() == rendered, "run: make manifests"


def test_the_grpc_stubs_match_the_proto_files(tmp_path):
    protos = [str(path.relative_to(REPO)) for path in REPO.glob("protos/vgpu_protos/*.proto")]
    outputs = [f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"]
    subprocess.run(
        [sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", *outputs, *protos],
        cwd=REPO,
        check=True,
    )
    generated = {path.name: path.read_text() for path in tmp_path.glob("*/*.py")}
    assert len(generated) == 2 * len(protos) > 0
    for name, text in generated.items():
        assert (REPO / "protos/vgpu_protos" / name).read_text() == text, "run: make protos"


def test_daemonsets_run_only_on_labelled_nodes():
    selectors = [
        each["spec"]["template"]["spec"]["nodeSelector"]
        for each in chart.plain_objects("DaemonSet")
    ]
    assert selectors == [{"vgpu.io/enabled": "true"}] * 2


async def test_the_gpu_operator_can_stop_the_agent_for_a_driver_upgrade():
    values = f"--values={REPO / 'manifests/values/gpu-operator.yaml'}"
    agent, _ = await chart.objects("DaemonSet", values)
    assert agent["spec"]["template"]["spec"]["nodeSelector"] == {
        "nvidia.com/gpu.deploy.device-plugin": "false",
        "nvidia.com/gpu.deploy.client": "true",
    }


async def test_every_chart_option_gives_flags_that_the_programs_know():
    options = [
        "runtimeClassName=nvidia",
        "gpuOperator=true",
        "agent.simulate=2xT4",
        "agent.driverRoot=/opt",
        "preload.enabled=false",
        "tolerate={nvidia.com/gpu}",
        r"dialects.resourceAliases.nvidia\.com/vgpu=nvidia.com/gpu",
    ]
    workloads = [
        each
        for each in yaml.safe_load_all(await chart.render(*options))
        if each and "template" in each.get("spec", {})
    ]
    assert len(workloads) == 2
    for workload in workloads:
        arguments = workload["spec"]["template"]["spec"]["containers"][0]["args"]
        env = os.environ | {"KUBECONFIG": os.devnull, "VGPU_NODE_NAME": "n"}
        result = subprocess.run(
            [sys.executable, "-m", "vgpu_cli", *arguments], env=env, capture_output=True
        )
        assert result.stderr.startswith(b"error: cannot use the kubeconfig")


@pytest.mark.parametrize(
    "setting", ["agent.kubletDir=/x", "agent.kubeletDir=x", "adopt=all", "agent.nodeLabel=gpu"]
)
async def test_the_schema_refuses_a_slip_in_the_values(setting):
    with pytest.raises(subprocess.CalledProcessError):
        await chart.render(setting)


@pytest.mark.parametrize(
    "file", sorted(REPO.glob("manifests/values/*")), ids=lambda file: file.name
)
async def test_the_api_server_takes_the_chart_for_each_platform(plane, file):
    rendered = await chart.render(f"--values={file}", "agent.kubeletDir=/data/kubelet")
    assert rendered != await chart.render("agent.kubeletDir=/data/kubelet")
    assert "/data/kubelet/pod-resources" in rendered
    in_default = rendered.replace(f"namespace: {chart.NAMESPACE}", "namespace: default")
    new = [each for each in yaml.safe_load_all(in_default) if each and each["kind"] != "Namespace"]
    plane.kubectl("create", "--dry-run=server", "-f", "-", stdin=yaml.dump_all(new))


def undescribed(schema, path=""):
    for name, field in schema.get("properties", {}).items():
        if "description" not in field:
            yield f"{path}.{name}"
        yield from undescribed(field.get("items", field), f"{path}.{name}")


@pytest.mark.parametrize("file", sorted(REPO.glob("crds/*.yaml")), ids=lambda file: file.name)
def test_every_field_of_a_crd_is_described(file):
    [version] = yaml.safe_load(file.read_text())["spec"]["versions"]
    assert list(undescribed(version["schema"]["openAPIV3Schema"])) == []
