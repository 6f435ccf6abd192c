"""Which nodes the operator lets an autoscaler remove."""

import pytest

from tests.autoscaling.cloud import HOSTNAME, Cloud
from tests.autoscaling.kinds import A100, GIB, T4
from tests.moves.builders import owned
from tests.sharing.builders import member
from vgpu_api import autoscaling, names
from vgpu_api.autoscaling import Autoscaler
from vgpu_operator.actions import node_marks
from vgpu_operator.core.model.reservations import Reservation
from vgpu_operator.core.model.scaling import Marks
from vgpu_operator.core.scaling import scale_down

KEEPS = Autoscaler.CLUSTER_AUTOSCALER.keeping_annotation


def cloud_with(*nodes, kinds=(), **settings):
    """Each node is a list with one pod, or a size in GiB, for each of its first GPUs."""
    cloud = Cloud([A100, T4], **settings)
    for number, pods in enumerate(nodes):
        kind = kinds[number] if kinds else A100
        node = cloud.add(kind)
        for card, pod in zip(kind.cards(node), pods, strict=False):
            if isinstance(pod, int):
                pod = owned(f"{node}-{card['index']}", memory=pod * GIB)
            mib = int(pod["spec"]["containers"][0]["resources"]["limits"][names.MEMORY][:-2])
            held = [{"gpu": card["uuid"], "memoryMiB": mib, "cores": 0}]
            cloud.plan.add_running(pod, node, {"main": held})
    for machine in cloud.machines.values():  # Earlier reviews saw only some of this.
        machine.taints = []
        cloud.publish(machine)
    cloud.review()
    return cloud


def kept(cloud):
    return [machine.kept for machine in cloud.machines.values()]


def test_a_node_stays_where_its_slice_fits_the_others_only_in_sum():
    cloud = cloud_with([50, 50], [50])
    assert kept(cloud) == [scale_down.NO_ROOM] * 2
    cloud.run(3600, every_s=120)
    assert cloud.evicted == []


def test_left_to_itself_the_model_strands_that_slice():
    cloud = cloud_with([50, 50], [50], steered=False)
    cloud.run(900, every_s=120)
    assert cloud.stranded


def test_a_node_goes_where_its_slices_fit_gpu_by_gpu():
    cloud = cloud_with([50, 50], [25, 25])
    assert kept(cloud) == [scale_down.NEEDED, ""]
    cloud.run(900, every_s=120)
    assert (list(cloud.machines), cloud.waiting, cloud.came) == (["n0"], [], [])


def test_two_nodes_never_count_on_the_same_room():
    assert kept(cloud_with([78, 50], [20, 78], [25, 78])).count("") == 0
    assert kept(cloud_with([78, 50], [60], [25], [25])).count("") == 2


def test_an_empty_node_goes_and_is_no_place_for_the_slices_of_others():
    cloud = cloud_with([10], [])
    assert kept(cloud) == [scale_down.NO_ROOM, ""]
    cloud.run(900, every_s=120)
    assert (list(cloud.machines), cloud.evicted) == (["n0"], [])


def test_a_node_that_is_not_autoscaled_is_a_place_and_gets_no_mark():
    cloud = cloud_with([10])
    cloud.plan.add_node("own", 80_000)
    cloud.review()
    assert kept(cloud) == [""]


def test_a_slice_fits_elsewhere_only_on_a_model_that_it_allows():
    picky = owned("picky", memory=GIB)
    picky["metadata"]["annotations"][names.MODELS] = "T4"
    assert kept(cloud_with([50], [picky], kinds=[A100, T4])) == [scale_down.NO_ROOM] * 2
    assert kept(cloud_with([50], [1], kinds=[A100, T4])) == [scale_down.NEEDED, ""]


@pytest.mark.parametrize(
    ("pods", "why"),
    [
        ([member("bare", memory=GIB)], scale_down.IRREPLACEABLE),
        ([owned("p", mark="kai", memory=GIB)], scale_down.PROTECTED),
        ([owned(name, gang="g", size=2, memory=GIB) for name in "ab"], scale_down.IN_GANG),
    ],
)
def test_work_that_must_not_be_evicted_keeps_its_node(pods, why):
    cloud = cloud_with([member("fixed", memory=60 * GIB)], pods)
    assert cloud.machines["n1"].kept == why


def test_the_slice_of_a_daemon_set_keeps_no_node():
    cloud = cloud_with([50, 50], [owned("daemon", kind="DaemonSet", memory=50 * GIB)])
    assert kept(cloud) == [scale_down.NO_ROOM, ""]


def test_a_node_is_kept_until_its_pods_have_had_their_min_runtime():
    cloud = cloud_with([member("fixed", memory=60 * GIB)], [owned("p", queue="q", memory=GIB)])
    cloud.plan.add_queue("q", minRuntime="1h")
    cloud.review()
    assert cloud.machines["n1"].kept == scale_down.YOUNG
    cloud.plan.now += 3700
    cloud.review()
    assert cloud.machines["n1"].kept == ""


def test_a_node_is_kept_while_a_waiting_pod_would_take_its_pods_share_of_the_limit():
    cloud = cloud_with([member("fixed", memory=9 * GIB)], [owned("p", queue="q", memory=40 * GIB)])
    cloud.plan.add_queue("q", limit="0.75")
    cloud.plan.submit(member("next", queue="q", memory=40 * GIB))
    cloud.review()
    assert cloud.machines["n1"].kept == scale_down.CONTESTED
    cloud.plan.remove("next")
    cloud.review()
    assert cloud.machines["n1"].kept == ""


def test_reserved_gpus_keep_their_node():
    cloud = cloud_with([])
    cloud.plan.add_queue("q")
    now = int(cloud.plan.server_time)
    reservation = Reservation(name="r", queue="q", gpus=1, start=now, end=now + 3600)
    cloud.plan.planner.set_reservations([reservation])
    cloud.review()
    assert kept(cloud) == [scale_down.AWAITED]


def test_slices_fill_fixed_nodes_and_then_the_oldest_though_a_newer_one_is_fuller():
    cloud = cloud_with([member("old", memory=GIB)], [member("new", memory=70 * GIB)])
    assert cloud.plan.place(member("p", memory=9 * GIB)).node == "n0"
    cloud.plan.add_node("own", 80_000)
    assert cloud.plan.place(member("q", memory=9 * GIB)).node == "own"


def test_a_spare_node_takes_a_pod_that_fits_nowhere_else_and_is_then_kept():
    cloud = cloud_with([70, 70], [])
    assert cloud.machines["n1"].has_taint(autoscaling.SPARE)
    assert cloud.plan.place(owned("small", memory=GIB)).node == "n0"
    assert cloud.plan.place(owned("large", memory=70 * GIB)).node == "n1"
    cloud.review()
    assert (cloud.machines["n1"].kept, cloud.machines["n1"].taints) == (scale_down.NO_ROOM, [])


@pytest.mark.parametrize(("why", "key"), [("", "vgpu.io/spare"), ("busy", None)])
def test_an_administrators_annotation_and_other_taints_are_left_alone(why, key):
    theirs = {"key": "gpu", "effect": "NoExecute", "timeAdded": "2020-01-01T00:00:00Z"}
    metadata = {"resourceVersion": "7", "annotations": {KEEPS: "true"}, "labels": {HOSTNAME: "n"}}
    node = {"metadata": metadata, "spec": {"taints": [theirs, {"key": autoscaling.STARTING.key}]}}
    marks = Marks("t", kept=why)
    assert node_marks.patch_for(node, marks, Autoscaler.CLUSTER_AUTOSCALER) == {
        "metadata": {
            "resourceVersion": "7",
            "labels": {autoscaling.TEMPLATE: "t", autoscaling.STARTED: "true"},
        },
        "spec": {"taints": [theirs, *[{"key": key, "effect": "PreferNoSchedule"}] * bool(key)]},
    }
