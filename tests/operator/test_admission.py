"""What the webhook makes of a pod."""

import copy

import pytest

from tests.support.builders import container, pod
from vgpu_api.errors import InvalidError
from vgpu_operator.webhook.defaulting import admit

CAPABILITIES = "NVIDIA_DRIVER_CAPABILITIES"


def with_env(name, value, **limits):
    variable = {"name": name, **({"value": value} if value else {"valueFrom": {"fieldRef": {}}})}
    return container("other", **limits) | {"env": [variable]}


@pytest.mark.parametrize(
    ("limits", "spelt_out"),
    [
        ({"gpu": 2}, {"gpu": "2", "memory-percent": "100", "cores": "100"}),
        ({"gpu": None, "cores": 30}, {"gpu": "1", "memory-percent": "30", "cores": "30"}),
        ({"gpu": None, "memory": "8Gi"}, {"gpu": "1", "memory": "8Gi"}),
    ],
)
def test_defaults_are_spelt_out_once(limits, spelt_out):
    manifest = pod("p", container(**limits), container("helper"), spec={"schedulerName": ""})
    assert admit(manifest, runtime_class="nvidia") == []
    expected = {f"vgpu.io/{name}": amount for name, amount in spelt_out.items()}
    spec = copy.deepcopy(manifest["spec"])
    assert spec["containers"][0]["resources"] == {"limits": expected, "requests": expected}
    assert (spec["schedulerName"], spec["runtimeClassName"]) == ("vgpu", "nvidia")
    admit(manifest, runtime_class="nvidia")
    assert manifest["spec"] == spec


def test_a_slice_pod_tolerates_the_gpu_nodes_taint_once():
    manifest = pod("p", gpu=1)
    for _ in range(2):
        admit(manifest, tolerated=["nvidia.com/gpu"])
    assert [each["key"] for each in manifest["spec"]["tolerations"]] == ["nvidia.com/gpu"]


def test_a_fraction_of_a_byte_is_rounded_up_for_the_api_server():
    admit(manifest := pod("p", memory="0.3Gi"))
    assert manifest["spec"]["containers"][0]["resources"]["limits"]["vgpu.io/memory"] == "308Mi"


def test_a_count_of_zero_hides_the_gpus_and_keeps_the_scheduler():
    manifest = pod("p", gpu=0, spec={"schedulerName": "default-scheduler"})
    admit(manifest)
    assert manifest["spec"]["schedulerName"] == "default-scheduler"
    assert manifest["spec"]["containers"][0]["env"] == [
        {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}
    ]


@pytest.mark.parametrize(
    "other",
    [
        with_env("NVIDIA_VISIBLE_DEVICES", "all"),
        with_env("NVIDIA_VISIBLE_DEVICES", None),
        with_env("NVIDIA_VISIBLE_DEVICES", "0,1", memory=4096),
        with_env("CUDA_DEVICE_MEMORY_LIMIT_0", "4097m", memory=4096),
        with_env("CUDA_DEVICE_MEMORY_LIMIT", "0", memory=4096),
        with_env("CUDA_DEVICE_SM_LIMIT", "31", cores=30),
        with_env("CUDA_DEVICE_SM_LIMIT", "0", cores=30),
        with_env("CUDA_DEVICE_MEMORY_SHARED_CACHE", "/tmp/mine", memory=4096),
        with_env("GPU_CORE_UTILIZATION_POLICY", "disable", cores=30),
        with_env("CUDA_DISABLE_CONTROL", "true", cores=30),
        with_env("CUDA_DEVICE_SM_LIMIT_0", "09", cores=30),
        with_env("CUDA_REDIRECT", "/usr/lib/libcuda.so.1", cores=30),
        with_env("CUDA_DEVICE_ORDER", "FASTEST_FIRST", gpu=2, cores=30),
        with_env("VGPU_MEMORY_MIB", "99999", memory=4096),
    ],
    ids=lambda other: str(other["env"][0].values()),
)
def test_a_variable_that_would_widen_the_slice_is_refused(other):
    with pytest.raises(
        InvalidError, match=f"container other sets {other['env'][0]['name']}.*remove it"
    ):
        admit(pod("p", container(gpu=1), other))


@pytest.mark.parametrize(
    "other",
    [
        with_env("NVIDIA_VISIBLE_DEVICES", "none"),
        with_env("CUDA_VISIBLE_DEVICES", "0", gpu=2),
        with_env("CUDA_DISABLE_CONTROL", "true", gpu=2),
        with_env("CUDA_DEVICE_MEMORY_LIMIT_0", "4g", memory=4096),
        with_env("CUDA_DEVICE_SM_LIMIT", "20", cores=30),
        with_env("CUDA_DEVICE_ORDER", "PCI_BUS_ID", gpu=2, cores=30),
        with_env("CUDA_DEVICE_ORDER", "FASTEST_FIRST", cores=30),
    ],
)
def test_a_variable_that_narrows_it_is_kept(other):
    variables = copy.deepcopy(other["env"])
    admit(pod("p", container(gpu=1), other))
    assert other["env"] == variables


def mounting(path):
    return {"volumeMounts": [{"name": "v", "mountPath": path}]}


@pytest.mark.parametrize(
    "field",
    [
        mounting("/etc/ld.so.preload"),
        mounting("/usr/local/vgpu/"),
        mounting("usr/local/bin/../vgpu/cache/usage"),
        mounting("/tmp/cudevshr.cache"),
        mounting("/overrideEnv"),
        {"terminationMessagePath": "/etc/ld.so.preload"},
    ],
    ids=str,
)
def test_a_mount_over_the_librarys_files_is_refused_only_for_part_of_a_gpu(field):
    admit(pod("p", container(gpu=1) | field, container("helper") | field))
    with pytest.raises(InvalidError, match="lift the cap on its slice; remove the mount"):
        admit(pod("p", container(memory=4096) | field))


@pytest.mark.parametrize("path", ["/tmp", "/etc", "/usr/local", "/usr/local/vgpu-data"])
def test_a_mount_around_or_beside_them_is_fine(path):
    assert admit(pod("p", container(memory=4096) | mounting(path))) == []


def test_the_refusal_of_hamis_switch_names_an_annotation_that_cures_it():
    manifest = pod("p", with_env("CUDA_DISABLE_CONTROL", "true", cores=30))
    with pytest.raises(InvalidError, match=r'annotate the pod vgpu\.io/preload: "false"'):
        admit(manifest)
    manifest["metadata"]["annotations"]["vgpu.io/preload"] = "false"
    assert admit(manifest) == []


STATIC = {"kubernetes.io/config.mirror": "x"}
MOUNT = mounting("/var/run//nvidia-container-devices/all")


@pytest.mark.parametrize(
    ("manifest", "cure"),
    [
        (pod("p", gpu=1, annotations=STATIC, spec={"nodeName": "n"}), "use a DaemonSet"),
        (pod("p", gpu=1, spec={"schedulerName": "volcano"}), "remove spec.schedulerName"),
        (pod("p", gpu=1, annotations={"cdi.k8s.io/x": "nvidia.com/gpu=all"}), "remove it"),
        (pod("p", gpu=1, annotations={"nvidia.cdi.k8s.io/pod": "nvidia.com/gpu=0"}), "remove it"),
        (pod("p", container(gpu=1) | MOUNT), "remove the mount"),
        (pod("p", gpu=0, memory=1024), "write 1 to 64"),
        (pod("p", gpu=1, annotations={"vgpu.io/topology": "close"}), "write nvlink or numa"),
    ],
)
def test_a_refusal_names_the_cure(manifest, cure):
    with pytest.raises(InvalidError, match=cure):
        admit(manifest)


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        pytest.param(pod("p", memory=300), "a CUDA context alone", id="less than a CUDA context"),
        (pod("p", container(), init=[container("i", gpu=1)]), "a kubelet restart can fail"),
        (pod("p", gpu=1, annotations={"vgpu.io/model": "T4"}), "will stay Pending"),
        (pod("p", with_env("NVIDIA_VISIBLE_DEVICES", "void", gpu=1)), "it gets no GPU"),
        (pod("p", with_env("NVIDIA_VISIBLE_DEVICES", "none", cores=30)), "it gets no GPU"),
        (pod("p", with_env(CAPABILITIES, "compute,video", cores=30)), "lacks utility in"),
        (pod("p", with_env(CAPABILITIES, "graphics", cores=30)), "lacks compute and utility"),
    ],
)
def test_doubtful_pods_get_a_warning(manifest, words):
    [warning] = admit(manifest)
    assert words in warning


@pytest.mark.parametrize(
    "manifest",
    [
        pod("p", with_env(CAPABILITIES, "utility, compute", cores=30)),
        pod("p", with_env(CAPABILITIES, "all", cores=30)),
        pod("p", with_env(CAPABILITIES, None, cores=30)),
        pod("p", with_env(CAPABILITIES, "compute", gpu=1)),
        pod(
            "p",
            with_env(CAPABILITIES, "compute", cores=30),
            annotations={"vgpu.io/preload": "false"},
        ),
    ],
)
def test_capabilities_get_no_warning_unless_the_library_would_miss_one(manifest):
    assert admit(manifest) == []
