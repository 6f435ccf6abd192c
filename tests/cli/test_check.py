import json

import pytest
import yaml
from typer.testing import CliRunner

from tests.dialects.builders import hami, kai, volcano
from tests.support.builders import pod
from tests.support.chart import REPO
from vgpu_cli.main import app


def check(*arguments, stdin=None):
    result = CliRunner().invoke(app, ["check", *map(str, arguments)], stdin, catch_exceptions=False)
    return result.exit_code, result.output


def test_check_prints_each_container_of_each_template():
    code, output = check(REPO / "manifests/examples")
    assert code == 0
    assert [" ".join(line.split()) for line in output.splitlines()] == [
        "OBJECT CONTAINER GPUS MEMORY EACH CORES EACH QUEUE GANG PRIORITY PLACEMENT",
        "Pod/claim cuda 1 8192 MiB 30 default - 0",
        "Pod/hami cuda 1 3000 MiB 30 default - 0",
        "Deployment/inference server 1 12288 MiB 40 default - 0 placement=spread isolation=hard",
        "Job/tune worker 1 50% 50 default tune(2) 0",
        "MPIJob/train Launcher launcher 0 - - default train(3) 0",
        "MPIJob/train Worker worker 2 100% 100 default train(3) 0",
        "Pod/notebook jupyter 1 8192 MiB 0 default - 0",
    ]


def test_one_refused_pod_fails_the_run_and_hides_no_other():
    job = {
        "kind": "Job",
        "metadata": {"name": "j"},
        "spec": {"tasks": [{"name": "w", "template": {"spec": volcano(memory=300)["spec"]}}]},
    }
    listed = {"kind": "List", "items": [hami(gpumem="8Gi"), job]}
    stdin = yaml.dump_all([listed, None, kai(gpu_fraction="0.5")])
    code, output = check("-o", "json", "--dialects={volcanoMemoryFactor: 10}", stdin=stdin)
    refused, task, fraction = json.loads(output)["pods"]
    assert code == 1
    assert refused["refusal"].endswith("write 8192")
    assert (task["object"], task["containers"][0]["memoryMiB"]) == ("Job/j w", 3000)
    assert fraction["containers"][0]["memoryPercent"] == 50


def test_check_warns_of_what_would_have_no_effect():
    slip, elsewhere = hami({"nvidia.com/use-gpu-type": "A100"}, gpu=1), hami(gpu=1)
    elsewhere["spec"]["schedulerName"] = "yunikorn"
    code, output = check(stdin=yaml.dump_all([slip, elsewhere]))
    assert code == 0
    assert "did you mean nvidia.com/use-gputype" in output
    assert "left to yunikorn" in output


def test_a_pod_may_name_its_node_in_a_manifest_or_from_a_cluster():
    manifest = hami(gpumem=1000)
    manifest["spec"]["nodeName"] = "node"
    assert check(stdin=yaml.dump(manifest))[0] == 0
    manifest["metadata"]["uid"] = "1234"
    assert check(stdin=yaml.dump(manifest))[0] == 0


@pytest.mark.parametrize(
    ("stdin", "words"),
    [
        ("a: [", "is not YAML or JSON"),
        ("a:\n\tb: 1", r"line 2: '\t' cannot come here"),
        ("[" * 7900, "is not YAML or JSON"),
        ("just words", "holds plain text"),
        pytest.param("[" * 150 + "]" * 150, "nested over 128 deep", id="deep"),
        pytest.param("- " * 100_000, "nested over 128 deep", id="endless"),
        ("a: &a [*a]", "recursive"),
        (yaml.dump(pod("p", annotations={"gpu-memory": 4096})), "put the value in quotes"),
        ("spec: {containers: [{name: a, resources: {limits: {vgpu.io/mem: 1}}}]}", "did you mean"),
        ("spec: {model: {resources: {limits: {nvidia.com/gpumem: 8Gi}}}}", "write 8192"),
        (yaml.dump(pod("p", gpu="0.5")), "for part of a GPU"),
        (yaml.dump(pod("p", gpu=1, annotations={"vgpu.io/model": "T4"})), "did you mean"),
    ],
    ids=lambda value: value[:20],
)
def test_what_could_never_run_fails_with_its_cause(stdin, words):
    code, output = check("-", stdin=stdin)
    assert code == 1
    assert words in output


def test_a_name_cannot_steer_the_terminal():
    _, output = check(stdin=yaml.dump(pod("p\x1b[2J\nrefused:", gpu=1)))
    assert r"Pod/p\x1b[2J\nrefused:" in output


LIMITS = "{limits: {nvidia.com/gpu: 2}}"
TRAIN_JOB = "apiVersion: trainer.kubeflow.org/v1alpha1\nkind: TrainJob\nmetadata: {name: t}\n"


def custom(spec, metadata=""):
    return f"apiVersion: a.dev/v1\nkind: Thing\nmetadata: {{name: t, {metadata}}}\nspec: {spec}\n"


def deployment(container, spec="", metadata=""):
    template = f"{{spec: {{containers: [{{name: c, image: i, {container}}}], {spec}}}}}"
    head = f"apiVersion: apps/v1\nkind: Deployment\nmetadata: {{name: d, {metadata}}}\n"
    return f"{head}spec: {{template: {template}}}\n"


def report(stdin):
    code, output = check("-o", "json", stdin=stdin)
    return code, json.loads(output)


def test_a_folder_is_read_as_kubectl_reads_it(tmp_path):
    (tmp_path / "deep/er").mkdir(parents=True)
    for name in "b.yaml", "a.json", "deep/er/c.yml", "README.md", "d.yaml.bak":
        (tmp_path / name).write_text(json.dumps(pod(name, gpu=1)))
    (tmp_path / "broken.yaml").symlink_to("nowhere")
    code, output = check(tmp_path, tmp_path / "d.yaml.bak")
    assert code == 1
    found = [line.split()[0] for line in output.splitlines() if line.startswith("Pod/")]
    assert found == ["Pod/a.json", "Pod/b.yaml", "Pod/deep/er/c.yml", "Pod/d.yaml.bak"]
    assert "broken.yaml: No such file" in output


def test_a_folder_without_manifests_is_an_error(tmp_path):
    code, output = check(tmp_path)
    assert (code, "holds no file that ends in .json" in output) == (1, True)


@pytest.mark.parametrize(
    ("stdin", "path"),
    [
        (
            f"{TRAIN_JOB}spec: {{runtimeRef: {{a: b}}, trainer: {{resourcesPerNode: {LIMITS}}}}}",
            "spec.trainer.resourcesPerNode",
        ),
        (custom(f"{{steps: [{{computeResources: {LIMITS}}}]}}"), "spec.steps[0].computeResources"),
        (custom(f"{{predictor: {{model: {{resources: {LIMITS}}}}}}}"), "model.resources"),
    ],
    ids=["TrainJob", "Tekton", "KServe"],
)
def test_a_request_without_a_template_is_shown_with_what_was_not_judged(stdin, path):
    code, found = report(stdin)
    [only] = found["pods"]
    assert (code, only["containers"][0]["gpus"]) == (0, 2)
    assert f"{path} was judged, and not what its controller adds" in only["warnings"][0]


@pytest.mark.parametrize(
    "spec",
    [
        f"{{template: {{spec: {{timeoutSeconds: 9, containers: [{{resources: {LIMITS}}}]}}}}}}",
        f"{{podSpec: {{containers: [{{name: c, resources: {LIMITS}}}]}}}}",
        f"{{numGpus: 2, template: {{spec: {{containers: [{{name: c, resources: {LIMITS}}}]}}}}}}",
    ],
    ids=["Knative's unnamed container", "a bare spec", "a field that repeats the request"],
)
def test_another_projects_template_is_judged_in_full(spec):
    code, found = report(custom(spec))
    [only] = found["pods"]
    assert (code, only["containers"][0]["gpus"], only["warnings"]) == (0, 2, [])


@pytest.mark.parametrize(
    ("stdin", "words"),
    [
        (TRAIN_JOB + "spec: {runtimeRef: {name: torch}}", "ClusterTrainingRuntime/torch"),
        (custom("{executor: {gpu: {name: nvidia.com/gpu, quantity: 1}}}"), "spec.executor.gpu"),
        (custom("{conf: {spark.executor.resource.gpu.amount: '1'}}"), "gpu.amount"),
        (custom("{resources: {nvidia.com/gpu: 1}}"), "spec.resources.nvidia.com/gpu"),
        (custom("{resources: {limits: {gpu: 1}}}"), "spec.resources.limits.gpu"),
        (custom("""{podSpecPatch: '{"limits": {"nvidia.com/gpu": "{{n}}"}}'}"""), "podSpecPatch"),
        (custom("{}", "annotations: {gpu-fraction: '0.5'}"), "annotations.gpu-fraction"),
        (deployment("", metadata="annotations: {gpu-memory: '99'}"), "annotations.gpu-memory"),
        (deployment("", "resourceClaims: [{name: gpu}]"), "resourceClaims"),
        ("{apiVersion: v1, kind: ConfigMap, data: {pod: 'nvidia.com/gpu: 1'}}", "data.pod"),
    ],
    ids=lambda value: value[-20:],
)
def test_gpus_that_may_be_missed_are_named_and_fail_the_run(stdin, words):
    code, output = check(stdin=stdin)
    assert code == 3
    assert words in output.partition("not judged: ")[2]


@pytest.mark.parametrize(
    "stdin",
    [
        "{apiVersion: v1, kind: ResourceQuota, spec: {hard: {nvidia.com/gpu: 4}}}",
        "{apiVersion: v1, kind: LimitRange, spec: {limits: [{max: {nvidia.com/gpu: 4}}]}}",
        "{apiVersion: scheduling.run.ai/v2, kind: Queue, spec: {resources: {gpu: {quota: 1}}}}",
        custom("{gpus: 0, tolerations: [{key: nvidia.com/gpu}], nodeSelector: {gpu: '1'}}"),
        f"{TRAIN_JOB}spec: {{runtimeRef: {{name: t, kind: Thing}}}}\n---\n{custom('{}')}",
    ],
    ids=["a quota", "a range", "a queue", "no request", "a runtime among the inputs"],
)
def test_what_only_speaks_of_gpus_passes(stdin):
    assert report(stdin) == (0, {"pods": [], "errors": [], "notJudged": []})


@pytest.mark.parametrize(
    ("stdin", "words"),
    [
        (deployment("resources: {limit: {}}"), "resources.limit is unknown; did you mean limits?"),
        (deployment(f"resource: {LIMITS}"), "containers[0].resource is unknown; did you mean"),
        (deployment(f"Resources: {LIMITS}"), "did you mean resources?"),
        (deployment("limits: {vgpu.io/gpu: 1}"), "belongs in a container's resources.limits"),
        (deployment("resources: {nvidia.com/gpu: 1}"), "belongs in a container's resources.limits"),
        (deployment("", f"resources: {LIMITS}"), "belongs in a container's resources.limits"),
        (deployment("resources: {limits: [nvidia.com/gpu: 1]}"), "limits must be a mapping"),
        (deployment("", "schedulername: vgpu"), "did you mean schedulerName?"),
        (deployment("").replace("containers", "container"), "did you mean containers?"),
        (deployment("", metadata="annotation: {}"), "did you mean annotations?"),
        (deployment("").replace("apps/v1", "v1"), "did you mean Deployment in apps/v1?"),
        (deployment("").replace("Deployment", "deployment"), "no kind 'deployment' in apps/v1"),
        (deployment("args: [--quiet, y]"), "args[1] must be text; put the value in quotes"),
        (deployment("").replace("name: c, ", ""), "missing required field `name`"),
        (custom("{containers: [{resources: {limit: {a.io/gpu: 1}}}]}"), "did you mean limits?"),
        (custom("{template: {metadata: {label: {}}, spec: {containers: []}}}"), "mean labels?"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_misspelt_or_misplaced_field_is_refused_by_name(stdin, words):
    code, found = report(stdin)
    assert code == 1
    assert words in found["pods"][0]["refusal"]


def test_another_vendors_gpu_is_named():
    code, output = check(stdin=deployment("resources: {limits: {amd.com/gpu: 1}}"))
    assert (code, "asks for amd.com/gpu, and gets nothing from vgpu" in output) == (0, True)
