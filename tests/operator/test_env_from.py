"""A container with envFrom gets the agent's variables as env, which beats it."""

import copy

import msgspec
import pytest

from tests.support.builders import container, gpus, pod
from tests.support.cluster import slices_of
from vgpu_api import variables
from vgpu_api.errors import InvalidError
from vgpu_api.slices import Slice
from vgpu_operator.webhook.defaulting import admit

ENV_FROM = {"envFrom": [{"configMapRef": {"name": "wide"}}]}
LONGEST = "x" * 63


def reading(name, key):
    field = {"apiVersion": "v1", "fieldPath": f"metadata.annotations['{key}']"}
    return {"name": name, "valueFrom": {"fieldRef": field}}


def env_of(stored, name):
    """As the kubelet resolves it."""
    spec, annotations = stored["spec"], stored["metadata"]["annotations"]
    [found] = [c for c in spec.get("initContainers", []) + spec["containers"] if c["name"] == name]
    return {
        entry["name"]: entry.get("value")
        or annotations[entry["valueFrom"]["fieldRef"]["fieldPath"].split("'")[1]]
        for entry in found.get("env", ())
    }


def handed_over(stored, name, *, by_cdi=False, whole=False):
    held = msgspec.convert(slices_of(stored)[name], list[Slice])
    return variables.of_slices(held, by_cdi=by_cdi) | ({} if whole else variables.of_library(held))


@pytest.mark.parametrize("by_cdi", [False, True])
async def test_the_binding_fills_in_what_the_agent_hands_over(cluster, start_webhook, by_cdi):
    await cluster.add_node("n", cards=gpus("n", 10_000, 20_000, 30_000, cdi=by_cdi))
    await start_webhook()
    containers = (
        container(LONGEST, gpu=2, memory_percent=10, cores=20) | ENV_FROM,
        container("whole", gpu=1) | ENV_FROM,
        container("without", memory=1000),
        container("helper") | ENV_FROM,
    )
    init = (
        container("sidecar", memory=600, sidecar=True) | ENV_FROM,
        container("init", memory=700) | ENV_FROM,
    )
    await cluster.submit(pod("p", *containers, init=init))
    bound = await cluster.bound("p")
    for name in LONGEST, "whole", "sidecar", "init":
        assert env_of(bound, name) == handed_over(bound, name, by_cdi=by_cdi, whole=name == "whole")
    assert env_of(bound, "without") == {}
    assert env_of(bound, "helper") == {"NVIDIA_VISIBLE_DEVICES": "void"}
    assert not [key for key in bound["metadata"]["annotations"] if key.startswith("without.")]


async def test_one_gpu_without_cdi_has_all_named_by_the_variable(cluster, start_webhook):
    first, second = gpus("n", 1000, 1000)
    await cluster.add_node("n", cards=[first | {"cdi": True}, second])
    await start_webhook()
    await cluster.submit(pod("p", container(gpu=2) | ENV_FROM))
    bound = await cluster.bound("p")
    assert env_of(bound, "main") == handed_over(bound, "main", whole=True)


async def test_a_copy_of_a_running_pod_gets_fresh_values(cluster, start_webhook):
    await cluster.add_node("n", 1000, 1000)
    await start_webhook()
    await cluster.submit(pod("p", container(memory=900) | ENV_FROM))
    running = await cluster.bound("p")
    annotations = running["metadata"]["annotations"]
    spec = running["spec"] | {"nodeName": None}
    await cluster.submit(pod("copy", annotations=annotations, spec=spec))
    copied = await cluster.bound("copy")
    assert copied["spec"]["containers"] == running["spec"]["containers"]
    assert env_of(copied, "main") == handed_over(copied, "main") != env_of(running, "main")


async def test_a_pod_that_was_admitted_without_the_entries_is_still_bound(cluster):
    await cluster.add_node("n", 1000)
    await cluster.submit(pod("p", container(memory=900) | ENV_FROM))
    await cluster.start_operator()
    assert env_of(await cluster.bound("p"), "main") == {}


def test_admitting_twice_changes_nothing():
    manifest = pod("p", container(gpu=2, cores=30) | ENV_FROM, container("b", gpu=1) | ENV_FROM)
    assert admit(manifest) == []
    manifest["spec"]["containers"][0]["env"].append({"name": "BY_ANOTHER_WEBHOOK", "value": "1"})
    once = copy.deepcopy(manifest)
    assert admit(manifest) == []
    assert manifest == once


def test_a_harmless_value_of_the_users_is_kept():
    own = {"name": "CUDA_DEVICE_MEMORY_LIMIT_0", "value": "1g"}
    admit(pod("p", main := container(memory=4096) | ENV_FROM | {"env": [own]}))
    assert [entry for entry in main["env"] if entry["name"] == own["name"]] == [own]


def test_an_annotation_cannot_be_filled_in_beforehand():
    annotations = {"main.env.vgpu.io/NVIDIA_VISIBLE_DEVICES": "all", "team": "a"}
    admit(manifest := pod("p", container(gpu=1) | ENV_FROM, annotations=annotations))
    assert manifest["metadata"]["annotations"] == {"team": "a"}


def test_an_entry_cannot_read_an_annotation_of_the_users_or_of_another_variable():
    for key in "mine", "main.env.vgpu.io/VGPU_CORES":
        env = {"env": [reading("NVIDIA_VISIBLE_DEVICES", key)]}
        with pytest.raises(InvalidError, match="sets NVIDIA_VISIBLE_DEVICES"):
            admit(pod("p", container(gpu=1) | ENV_FROM | env))


@pytest.mark.parametrize(
    ("changed", "entries"),
    [
        pytest.param(
            container("small", memory=600) | ENV_FROM,
            [reading("NVIDIA_VISIBLE_DEVICES", "small.env.vgpu.io/NVIDIA_VISIBLE_DEVICES")],
            id="another name",
        ),
        pytest.param(container(memory=600), [], id="no envFrom, so nothing fills it in"),
        pytest.param(
            container(gpu=0) | ENV_FROM,
            [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
            id="no GPU",
        ),
    ],
)
def test_entries_that_were_for_another_container_are_replaced(changed, entries):
    admit(pod("p", original := container(gpu=2, memory=9000) | ENV_FROM))
    admit(pod("p", edited := changed | {"env": original["env"]}))
    assert [each for each in edited["env"] if each["name"] == "NVIDIA_VISIBLE_DEVICES"] == entries
    assert "main.env.vgpu.io" not in str(edited)
