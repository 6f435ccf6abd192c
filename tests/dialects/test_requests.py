"""Each dialect keeps its own meaning."""

import copy
import json

import pytest

from tests.dialects.builders import admitted, hami, kai, koordinator, shared, volcano
from tests.support.builders import container
from vgpu_api.errors import InvalidError
from vgpu_operator.parsing.dialects import options

MEANINGS = [
    (hami(gpu=2, gpumem=4096, gpucores=30), (2, 4096, 30)),
    (hami(gpu=2), (2, "100%", 100)),
    (hami(gpu=1, gpucores=30), (1, "100%", 30)),
    (hami(gpu=1, gpucores=0), (1, "100%", 0)),
    (hami(gpumem="4k"), (1, 4000, 0)),
    (hami(gpucores=30), (1, "100%", 30)),
    (hami(gpumem=1000, gpucores=130), (1, 1000, 100)),
    (hami(gpumem=1000, gpumem_percentage=50), (1, 1000, 0)),
    (hami(gpumem=1000, gpumem_percentage=100), (1, 1000, 100)),
    (hami(gpu=1, gpumem_percentage=0), (1, "100%", 100)),
    (hami(gpumem_percentage=25, priority=0), (1, "25%", 0)),
    (hami(gpu=0, gpumem=1000), None),
    (hami(priority=1), None),
    (hami(**{"mig-1g.5gb": 2}), (2, "100%", 100)),
    (hami(**{"mig-1g.5gb": 1, "mig-2g.10gb": 0}), (1, "100%", 100)),
    (hami(**{"mig-1g.5gb": 0}), None),
    (volcano(number=2, memory=4096, cores=30), (2, 4096, 30)),
    (volcano(number=1), (1, "100%", 0)),
    (volcano(memory=3000), (1, 3000, 0)),
    (volcano(cores=30), (1, "100%", 30)),
    (volcano(number=1, memory=1000, memory_percentage=50), (1, "50%", 0)),
    (volcano(number=1, memory=1000, memory_percentage=101), (1, 1000, 0)),
    (volcano(number=1, memory=1000, memory_percentage=0), (1, 1000, 0)),
    (volcano(number=0), None),
    (volcano(cores=0), None),
    (shared(2, gpu_memory="8Gi", gpu_core=60), (2, 4096, 30)),
    (shared(3, gpu_memory="1000Mi"), (3, 334, 0)),
    (shared(4, gpu_memory_ratio=200), (4, "50%", 0)),
    (koordinator(gpu=50), (1, "50%", 50)),
    (koordinator(gpu=200), (2, "100%", 100)),
    (koordinator(gpu_memory_ratio=200, gpu_core=100), (2, "100%", 50)),
    (koordinator(gpu_memory="16Gi", gpu_core=200), (2, 8192, 100)),
    (koordinator(gpu_memory="2Gi", gpu_memory_ratio=0), (1, 2048, 0)),
    (kai(gpu_memory="4096", gpu_fraction_num_devices="2"), (2, 4096, 0)),
    (kai(gpu_fraction="0.07"), (1, "7%", 0)),
    (kai(gpu_fraction="0.125"), (1, "13%", 0)),
    (kai({"gpu": 2}), (2, "100%", 100)),
]


def title(value):
    if isinstance(value, dict) and "spec" in value:
        return str(value["spec"]["containers"][0]["resources"] | value["metadata"]["annotations"])
    return None


@pytest.mark.parametrize(("manifest", "meaning"), MEANINGS, ids=title)
def test_a_request_in_any_dialect_becomes_our_limits_once(manifest, meaning):
    resources = manifest["spec"]["containers"][0]["resources"]
    written = dict(resources["limits"])
    assert admitted(manifest).get("main") == meaning
    assert {k: n for k, n in resources["limits"].items() if "vgpu.io/" not in k} == written
    assert manifest["spec"]["schedulerName"] == "vgpu" or meaning is None
    once = copy.deepcopy(manifest)
    admitted(manifest)
    assert manifest == once


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (hami(gpu=1, gpumem="8Gi"), "nvidia.com/gpumem: 8Gi .* write 8192$"),
        (hami(gpumem="500Mi"), "write 500$"),
        (hami(gpumem_percentage=101), "write 100 or less"),
        (hami(gpu="0.5"), "not a whole number"),
        (hami(gpu=-1), "not a whole number"),
        (hami(gpu=65), "write 1 to 64"),
        (hami(**{"mig-1g.5gb": 1, "mig-2g.10gb": 1}), "two profiles in one pod"),
        (hami(gpu=1, **{"mig-1g.5gb": 1}), "keep one"),
        (hami(**{"mig-small": 1}), "mig-small names no MIG profile"),
        (hami({"vgpu.io/mig": "2g.10gb"}, **{"mig-1g.5gb": 1}), "vgpu.io/mig disagrees"),
        (hami(gpu=1, gpu_mem=3000), "gpu-mem is unknown; did you mean nvidia.com/gpumem"),
        (volcano(number=1, mem=3000), "did you mean volcano.sh/vgpu-memory"),
        (hami(**{"gpu.shared": 1}), "time-slicing"),
        (hami({"scheduling.koordinator.sh/device-joint-allocate": "{}"}, gpu=1), "joint"),
        (hami({"nvidia.com/vgpu-mode": "mps"}, gpu=1), "MPS"),
        (hami({"hami.io/gpu-scheduler-policy": "mutex,binpack"}, gpu=1), "mutex"),
        (hami({"nvidia.com/use-gputype": "A100|V100"}, gpu=1), "plain comma list"),
        (hami({"nvidia.com/use-gputype": "T4", "vgpu.io/models": "L4"}, gpu=1), "keep one"),
        (volcano(number=1, memory="8Gi"), "write 8192$"),
        (volcano(number=1, cores=130), "write 100 or less"),
        (volcano({"volcano.sh/vgpu-mode": "mps"}, number=1), "MPS"),
        (volcano({"volcano.sh/vgpu-podgroup-policy": "spread"}, number=1), "podgroup-policy"),
        (shared(1), "exactly one of"),
        (shared(0, gpu_memory="1Gi"), "asks for nothing"),
        (shared(2, gpu=100), "remove the other"),
        (shared(2, gpu_memory="1Gi", gpu_core=61), "cannot be dealt out"),
        (koordinator(gpu=150), "multiple of 100"),
        (koordinator(gpu_core=50), "exactly one of"),
        (koordinator(gpu_memory="1Gi", gpu_memory_ratio=50), "exactly one of"),
        (koordinator(gpu_memory=4096), "means bytes; write 4096Mi"),
        (
            koordinator({"scheduling.koordinator.sh/device-allocate-hint": "{"}, gpu=50),
            "write JSON",
        ),
        (koordinator({"scheduling.koordinator.sh/device-joint-allocate": "{}"}, gpu=50), "joint"),
        (kai(gpu_fraction="1"), "between 0 and 1"),
        (kai(gpu_fraction="0,5"), "gpu-fraction: 0,5 is not a number"),
        (kai(gpu_memory="8Gi"), "write 8192$"),
        (kai(gpu_memory="0"), "write 1 or more"),
        (kai(gpu_fraction_num_devices="2"), "exactly one of"),
        (kai(gpu_fraction="0.5", gpu_memory="1000"), "exactly one of"),
        (kai(gpu_fraction="0.5", mps="true"), "MPS"),
        (kai(gpu_fraction="0.5", gpu_fraction_container_name="x"), "one of its containers"),
        (kai({"gpu": 1}, gpu_fraction="0.5"), "keep one"),
    ],
    ids=title,
)
def test_a_refusal_names_the_cause(manifest, words):
    with pytest.raises(InvalidError, match=words):
        admitted(manifest)


def test_kai_serves_the_named_container_and_hides_the_gpus_from_the_rest():
    manifest = kai(gpu_fraction="0.5", gpu_fraction_container_name="fetch")
    manifest["spec"]["initContainers"] = [container("fetch")]
    assert admitted(manifest) == {"fetch": (1, "50%", 0)}
    assert manifest["spec"]["containers"][0]["env"][0]["value"] == "void"


def test_the_pod_records_what_was_asked():
    manifest = volcano({"nvidia.com/use-gputype": "A100", "team": "x"}, number=2, memory="4k")
    admitted(manifest)
    annotations = manifest["metadata"]["annotations"]
    assert json.loads(annotations.pop("vgpu.io/asked")) == {
        "v": 1,
        "dialects": ["volcano"],
        "schedulerName": "volcano",
        "containers": {"main": {"volcano.sh/vgpu-number": "2", "volcano.sh/vgpu-memory": "4k"}},
        "annotations": {"nvidia.com/use-gputype": "A100"},
    }
    assert annotations == {"nvidia.com/use-gputype": "A100", "team": "x", "vgpu.io/models": "A100"}


@pytest.mark.parametrize(
    ("settings", "manifest", "meaning"),
    [
        ("volcanoMemoryFactor: 10", volcano(number=1, memory=3000), (1, 30_000, 0)),
        ("hamiMemoryFactor: 1024", hami(gpumem=8), (1, 8192, 0)),
        ("{hamiDefaultMemory: 5000}", hami(gpucores=10), (1, 5000, 10)),
        ("{hamiDefaultCores: 20}", hami(gpumem=1000), (1, 1000, 20)),
        ("resourceAliases: {nvidia.com/vgpu: nvidia.com/gpu}", hami(vgpu=2, gpumem=9), (2, 9, 0)),
    ],
)
def test_the_old_stacks_settings_carry_over(settings, manifest, meaning):
    assert admitted(manifest, options.parse(settings)) == {"main": meaning}


def test_a_pod_of_an_unknown_scheduler_is_left_alone_until_that_is_listed():
    manifest = hami(gpu=1)
    manifest["spec"]["schedulerName"] = "ours-from-2024"
    before = copy.deepcopy(manifest)
    assert admitted(manifest) == {}
    assert manifest == before
    assert admitted(manifest, options.parse("schedulers: [ours-from-2024]"))


def test_a_pod_for_another_vendors_device_stays_with_its_scheduler():
    manifest = volcano()
    manifest["spec"]["containers"][0]["resources"]["limits"] = {"huawei.com/Ascend910B": "1"}
    admitted(manifest)
    assert manifest["spec"]["schedulerName"] == "volcano"


def test_a_launcher_without_gpus_follows_its_workers_to_our_scheduler():
    admitted(manifest := volcano())
    assert manifest["spec"]["schedulerName"] == "vgpu"


MODELS = {"a10": "NVIDIA A10", "a100": "NVIDIA A100-SXM4-80GB", "t4": "Tesla T4"}
USE, NO_USE = "nvidia.com/use-gputype", "nvidia.com/nouse-gputype"


@pytest.mark.parametrize(
    ("manifest", "nodes"),
    [
        (hami({USE: "a10"}, gpu=1), {"a10"}),
        (hami({USE: " T4 , SXM4-8"}, gpu=1), {"t4", "a100"}),
        (hami({USE: "A10", NO_USE: "A100"}, gpu=1), {"a10"}),
        (hami({USE: "NVIDIA-Tesla"}, gpu=1), {"t4"}),
        (hami({USE: "NVIDIA"}, gpu=1), set(MODELS)),
        (hami({USE: "", NO_USE: " "}, gpu=1), set(MODELS)),
        (hami({USE: "A[1]0"}, gpu=1), set()),
        (volcano({USE: "A10,A100", NO_USE: "A100"}, number=1), {"a10", "a100"}),
        (volcano({NO_USE: "A10"}, number=1), {"t4", "a100"}),
        (volcano({NO_USE: ""}, number=1), set(MODELS)),
        (hami({"nvidia.com/use-gpuuuid": "GPU-a10, GPU-t4"}, gpu=1), {"a10", "t4"}),
        (volcano({"volcano.sh/vgpu-nouse-gpuuuid": "GPU-t4"}, number=1), {"a10", "a100"}),
    ],
    ids=title,
)
def test_a_dialects_annotations_limit_which_gpus_a_pod_may_have(plan, manifest, nodes):
    for name, model in MODELS.items():
        card = {"uuid": f"GPU-{name}", "model": model, "memoryMiB": 16_000, "healthy": True}
        plan.add_node(name, cards=[card])
    admitted(manifest)
    assert plan.feasible(manifest) == nodes


NUMA = '{"gpu": {"requiredTopologyScope": "NUMANode"}}'
HINT = {"scheduling.koordinator.sh/device-allocate-hint": NUMA}
PARTITION = {"scheduling.koordinator.sh/gpu-partition-spec": '{"allocatePolicy": "Restricted"}'}


@pytest.mark.parametrize(
    ("manifest", "ours"),
    [
        (hami({"nvidia.com/numa-bind": "True"}, gpu=2), {"vgpu.io/topology": "numa"}),
        (hami({"nvidia.com/numa-bind": "junk"}, gpu=2), {}),
        (hami({"hami.io/node-scheduler-policy": "spread"}, gpu=1), {"vgpu.io/placement": "spread"}),
        (hami({"hami.io/gpu-scheduler-policy": "binpack"}, gpu=1), {}),
        (hami({"nvidia.com/vgpu-mode": "hami-core,mig"}, gpu=1), {}),
        (hami({"nvidia.com/vgpu-mode": "hami-core"}, gpu=1), {"vgpu.io/mig": "none"}),
        (hami({"nvidia.com/vgpu-mode": "mig"}, gpumem=8000), {"vgpu.io/mig": "any"}),
        (volcano({"volcano.sh/vgpu-mode": "mig"}, memory=8000), {"vgpu.io/mig": "any"}),
        (hami({"nvidia.com/vgpu-mode": "mig"}, **{"mig-1g.5gb": 1}), {"vgpu.io/mig": "1g.5gb"}),
        (kai({"mig-1g.10gb.me": 1}), {"vgpu.io/mig": "1g.10gb+me"}),
        (hami(PARTITION, gpu=2), {"vgpu.io/topology": "nvlink"}),
        (koordinator(HINT, gpu=200), {"vgpu.io/topology": "numa"}),
        (koordinator(PARTITION, gpu=200), {"vgpu.io/topology": "nvlink"}),
    ],
    ids=title,
)
def test_a_dialects_placement_annotations_become_ours(manifest, ours):
    written = dict(manifest["metadata"]["annotations"])
    admitted(manifest)
    del manifest["metadata"]["annotations"]["vgpu.io/asked"]
    assert manifest["metadata"]["annotations"] == written | ours


def test_two_topologies_at_once_are_refused_in_koordinators_words():
    with pytest.raises(InvalidError, match="gpu-partition-spec asks for NVLink as well"):
        admitted(koordinator(HINT | PARTITION, gpu=200))


def opted_out(manifest, value="true"):
    manifest["spec"]["containers"][0]["env"] = [{"name": "CUDA_DISABLE_CONTROL", "value": value}]
    return manifest


def beside(manifest, **limits):
    manifest["spec"]["containers"].append(hami(**limits)["spec"]["containers"][0] | {"name": "b"})
    return manifest


@pytest.mark.parametrize(
    ("manifest", "preload"),
    [
        (opted_out(hami(gpumem=4096)), "false"),
        (beside(opted_out(hami(gpumem=4096), "1"), gpu=1), "false"),
        (beside(opted_out(hami(gpumem=4096))), "false"),
        (opted_out(hami(gpumem=4096), "false"), None),
        (beside(opted_out(hami(gpu=1)), gpumem=4096), None),
    ],
)
def test_hamis_switch_for_its_library_becomes_ours(manifest, preload):
    admitted(manifest)
    assert manifest["metadata"]["annotations"].get("vgpu.io/preload") == preload


@pytest.mark.parametrize(
    "manifest",
    [
        pytest.param(beside(opted_out(hami(gpumem=4096)), gpumem=4096), id="one of two"),
        pytest.param(opted_out(hami({"vgpu.io/preload": "true"}, gpumem=4096)), id="against ours"),
    ],
)
def test_hamis_switch_is_refused_where_ours_would_mean_more(manifest):
    with pytest.raises(InvalidError, match="sets CUDA_DISABLE_CONTROL"):
        admitted(manifest)
