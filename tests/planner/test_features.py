"""A pod goes only to a kubelet that declares the features that it uses."""

import msgspec
import pytest

from tests.support.builders import container, node, pod
from vgpu_api.k8s import objects


def restarting(action):
    return container("c") | {"restartPolicyRules": [{"action": action}]}


def mounting(**fields):
    return container() | {"volumeMounts": [{"name": "v", "mountPath": "/v", **fields}]}


def declare(plan, name, *features):
    manifest = node(name)
    manifest["status"]["declaredFeatures"] = features
    plan.handlers.node(msgspec.convert(manifest, objects.Node))


@pytest.mark.parametrize(
    ("manifest", "feature"),
    [
        (pod("p", restarting("RestartAllContainers")), "RestartAllContainersOnContainerExits"),
        (
            pod("p", init=[restarting("RestartAllContainers")]),
            "RestartAllContainersOnContainerExits",
        ),
        (
            pod("p", spec={"hostNetwork": True, "hostUsers": False}),
            "UserNamespacesHostNetworkSupport",
        ),
        (pod("p", mounting(bindMountOptions=["noexec"])), "VolumeBindMountOptions"),
    ],
)
def test_a_pod_waits_until_a_node_declares_its_feature(plan, manifest, feature):
    declare(plan, "a", "Another")
    declare(plan, "b")
    assert not plan.place(manifest)
    assert f"2 nodes without {feature} in status.declaredFeatures" in plan.diagnoses["p"].message
    declare(plan, "b", feature)
    assert plan.run()["p"].node == "b"


def test_a_full_node_with_the_feature_is_worth_waiting_for(plan):
    declare(plan, "n", "RestartAllContainersOnContainerExits")
    plan.place(pod("first", cpu=64))
    plan.place(pod("p", container(cpu=1), restarting("RestartAllContainers")))
    assert plan.diagnoses["p"].code == "NoCapacity"


@pytest.mark.parametrize(
    "manifest",
    [
        pod("p", restarting("Restart")),
        pod("p", spec={"hostNetwork": True}),
        pod("p", spec={"hostUsers": False}),
        pod("p", mounting()),
    ],
)
def test_similar_fields_need_no_feature(plan, manifest):
    declare(plan, "n")
    assert plan.place(manifest)
