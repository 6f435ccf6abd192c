"""What the operator asks an autoscaler for, and what a model of one then adds."""

from unittest import mock

import msgspec
import pytest

from tests.autoscaling.cloud import (
    HOSTNAME,
    Cloud,
    in_queue,
    requests_of,
    requirements_of,
    templates_of,
    whole,
)
from tests.autoscaling.kinds import A100, GIB, H100, T4, Kind, settings
from tests.claims.world import World, stop_all
from tests.sharing.builders import annotated, apart, gang_of, member, spread
from tests.support import dra
from tests.support.builders import pod
from vgpu_api import autoscaling, names
from vgpu_api.autoscaling import Autoscaler
from vgpu_api.k8s import storage
from vgpu_operator.core.model.gangs import Group
from vgpu_operator.core.model.pods import MinResources
from vgpu_operator.core.model.policies import Cap, Measure
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.core.scaling import unmade
from vgpu_operator.core.scaling.scale_up import MOST_STAND_INS_OF_A_QUEUE
from vgpu_operator.core.scaling.scaler import PATIENCE_S

ZONE = "topology.kubernetes.io/zone"


def asked_for(*pods, cloud=None):
    cloud = cloud or Cloud()
    cloud.plan.submit(*pods)
    return cloud.review()


def in_zone(kind, zone):
    return kind._replace(labels=((ZONE, zone),))


def terms_of(stand_in, side):
    return stand_in["spec"]["affinity"][side]["requiredDuringSchedulingIgnoredDuringExecution"]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        pytest.param({"memory": 4 * GIB}, [T4, A100, H100], id="a small slice takes any"),
        pytest.param({"memory": 40 * GIB}, [A100, H100], id="40 GiB are not four T4s"),
        pytest.param({"memory": GIB, "gpu": 3}, [T4], id="three slices need three GPUs"),
        pytest.param({"memory": GIB, "annotations": {names.MODELS: "a1*"}}, [], id="a pattern"),
        pytest.param({"memory": GIB, "annotations": {names.MODELS: "*a1*"}}, [A100], id="a star"),
        pytest.param({"gpu": 1, "annotations": {names.NOT_MODELS: "T4,H100"}}, [A100], id="not"),
        pytest.param({"gpu": 1, "annotations": {names.POOL: "fast"}}, [H100], id="a pool"),
        pytest.param({"gpu": 1, "annotations": {names.GPUS: "GPU-1"}}, [], id="a UUID"),
        pytest.param({"memory": 100 * GIB}, [], id="no GPU is large enough"),
        pytest.param({"gpu": 1, "spec": {"priority": -100}}, [], id="an expendable pod"),
    ],
)
def test_a_stand_in_names_the_templates_whose_gpus_would_do(fields, kinds):
    named = [templates_of(each) for each in asked_for(pod("p", **fields)).values()]
    assert named == ([sorted(kind.name for kind in kinds)] if kinds else [])


def test_a_stand_in_asks_for_the_sum_over_its_gpus_in_both_units():
    [stand_in] = asked_for(pod("p", gpu=2, memory=40_700, cores=30, cpu="1500m")).values()
    assert requests_of(stand_in) == {
        "cpu": "1500m",
        names.GPU: "2",
        names.MEMORY: str(81_400 * 2**20),
        names.MEMORY_PERCENT: "100",
        names.CORES: "60",
    }


def test_one_node_comes_however_long_its_agent_takes():
    cloud = Cloud(boot_s=600)
    cloud.plan.submit(pod("p", memory=40 * GIB))
    cloud.run(300)
    [machine] = cloud.machines.values()
    assert machine.has_taint(autoscaling.STARTING)
    cloud.run(600)
    assert (cloud.came, cloud.waiting, cloud.stand_ins) == ([[A100.name]], [], {})
    assert machine.taints == []


def test_a_new_node_takes_no_pod_while_that_has_a_stand_in():
    cloud = Cloud([A100], boot_s=30)
    cloud.plan.submit(pod("p", memory=GIB))
    cloud.run(30)
    cloud.plan.now += 30
    cloud.boot()
    assert (cloud.plan.run(), list(cloud.stand_ins)) == ({}, ["p"])
    assert cloud.plan.diagnoses["p"].code is Code.NO_CAPACITY
    assert (cloud.review(), cloud.waiting) == ({}, [])


@pytest.mark.parametrize(
    ("autoscaler", "requirement", "values"),
    [
        (Autoscaler.CLUSTER_AUTOSCALER, (HOSTNAME, "NotIn"), ["n0"]),
        (Autoscaler.KARPENTER, (autoscaling.STARTED, "DoesNotExist"), []),
    ],
)
def test_a_fragmented_pods_stand_in_fits_no_node_that_is_there(autoscaler, requirement, values):
    cloud = Cloud([A100], autoscaler=autoscaler)
    cloud.add(A100)
    asked = asked_for(*(pod(name, memory=50 * GIB) for name in "abc"), cloud=cloud)
    assert cloud.plan.diagnoses["c"].code is Code.FRAGMENTED
    assert (list(asked), requirements_of(asked["c"])[requirement]) == (["c"], values)
    assert cloud.machines["n0"].metadata["labels"][autoscaling.STARTED] == "true"


def test_nodes_come_only_for_what_a_queues_limit_leaves():
    cloud = Cloud([A100])
    cloud.plan.add_queue("team", limit="3")
    cloud.plan.submit(*(in_queue(whole(f"p{n:02}"), "team") for n in range(20)))
    assert list(cloud.review()) == ["p00", "p01", "p02"]
    cloud.run(600)
    assert (cloud.came, len(cloud.waiting)) == ([[A100.name] * 2], 17)


def test_a_pools_limit_leaves_only_the_other_templates():
    cloud = Cloud()
    cloud.plan.add_queue("team", pools={"fast": {"limit": "0"}})
    [stand_in] = asked_for(member("p", queue="team", memory=40 * GIB), cloud=cloud).values()
    assert templates_of(stand_in) == [A100.name]


def test_a_gang_that_can_afford_only_large_gpus_asks_only_for_those():
    cloud = Cloud([T4, A100])
    cloud.plan.add_queue("team", limit="1")
    asked = asked_for(*gang_of("g", 4, queue="team", memory=10 * GIB), cloud=cloud)
    assert [templates_of(each) for each in asked.values()] == [[A100.name]] * 4


def test_nodes_come_only_for_what_a_resource_quota_leaves():
    cloud = Cloud([A100])
    cap = Cap("q", "requests.vgpu.io/memory", Measure.MEMORY, scopes=(), hard=100 * GIB)
    cloud.plan.planner.set_caps({"default": [cap]})
    assert len(asked_for(*(pod(f"p{n}", memory=40 * GIB) for n in range(9)), cloud=cloud)) == 2


def test_an_empty_node_that_only_a_quota_keeps_a_pod_from_does_not_rule_out_its_template():
    cloud = Cloud([A100])
    cloud.add(A100)
    cap = Cap("q", "requests.vgpu.io/gpu", Measure.GPUS, scopes=(), hard=0)
    cloud.plan.planner.set_caps({"default": [cap]})
    assert not asked_for(*(whole(name) for name in "abc"), cloud=cloud)
    cloud.plan.planner.set_caps({})
    assert list(cloud.review()) == ["c"]


def test_no_node_comes_for_an_incomplete_gang_or_a_missing_queue():
    assert not asked_for(*gang_of("g", 2, size=3, gpu=1), member("p", queue="typo", gpu=1))


def test_no_node_comes_for_a_pod_that_can_preempt():
    cloud = Cloud([A100])
    cloud.add(A100)
    asked_for(whole("low", 2), cloud=cloud)
    assert not asked_for(whole("high", 2, spec={"priority": 9}), cloud=cloud)
    assert cloud.node_of("high") == "n0"


@pytest.mark.parametrize(
    ("sizes_gib", "nodes"), [([45] * 5, 3), ([45, 45, 30, 30], 1), ([45, 45, 45, 10], 2)]
)
def test_a_gang_gets_its_nodes_in_one_go(sizes_gib, nodes):
    cloud, size = Cloud([A100]), len(sizes_gib)
    for number, gib in enumerate(sizes_gib):
        cloud.plan.submit(member(f"m{number}", gang="g", size=size, memory=gib * GIB))
    cloud.run(300)
    assert (cloud.came, cloud.waiting) == ([[A100.name] * nodes], [])


def test_a_gang_keeps_the_room_that_it_has_and_asks_for_the_rest():
    cloud = Cloud([A100])
    cloud.add(A100)
    assert len(asked_for(*gang_of("g", 5, gpu=1), cloud=cloud)) == 3
    assert "waits" in cloud.machines["n0"].kept


def test_a_gang_that_cannot_get_all_its_nodes_gives_them_back():
    cloud = Cloud([A100], most=2)
    cloud.plan.submit(*gang_of("g", 5, gpu=1))
    cloud.run(PATIENCE_S, every_s=120)
    assert len(cloud.machines) == 2
    cloud.run(1200, every_s=120)
    assert (cloud.machines, cloud.stand_ins) == ({}, {})
    cloud.most = 3
    cloud.run(PATIENCE_S, every_s=120)
    assert cloud.waiting == []


def test_a_gangs_nodes_come_in_one_zone_and_then_in_the_one_that_it_has():
    cloud = Cloud([in_zone(A100, "a"), in_zone(A100, "b")])
    gang = annotated(gang_of("g", 4, gpu=1), {names.GANG_TOPOLOGY: ZONE})
    for stand_in in asked_for(*gang, cloud=cloud).values():
        [term] = terms_of(stand_in, "podAffinity")
        [peers] = term["labelSelector"]["matchExpressions"]
        assert term["topologyKey"] == ZONE
        assert list(peers["values"]) == [stand_in["metadata"]["labels"][peers["key"]]]
    cloud.add(in_zone(A100, "b"))
    assert [requirements_of(each)[ZONE, "In"] for each in cloud.review().values()] == [["b"]] * 2


def submit_driver(cloud, min_resources):
    group = Group(size=1, min_resources=min_resources)
    driver = pod("driver", annotations={"scheduling.k8s.io/group-name": "job"}, cpu=1)
    cloud.plan.submit(driver)
    key = cloud.plan.handlers.pending["driver"].pod.membership.group
    cloud.plan.planner.set_groups({key: group})


def test_a_gang_whose_min_resources_no_gpu_can_meet_keeps_no_node_for_ever():
    cloud = Cloud([A100])
    cloud.add(A100)
    submit_driver(cloud, MinResources(cpu=10**6))
    cloud.run(PATIENCE_S + 1200, every_s=200)
    assert (cloud.machines, cloud.waiting) == ({}, ["driver"])


def test_nodes_come_for_the_pods_that_min_resources_announce():
    cloud = Cloud([A100])
    submit_driver(cloud, MinResources(gpus=5))
    cloud.run(300)
    assert (cloud.came, cloud.waiting) == ([[A100.name] * 3], [])


def test_a_stand_in_has_its_pods_selector_tolerations_and_volumes_zone():
    cloud, toleration = Cloud(), {"key": "gpu", "operator": "Exists"}
    zone = {"matchExpressions": [{"key": ZONE, "operator": "In", "values": ["b"]}]}
    volume = {"spec": {"nodeAffinity": {"required": {"nodeSelectorTerms": [zone]}}}}
    claim = {"metadata": {"annotations": {storage.BIND_COMPLETED: ""}}, "spec": {"volumeName": "v"}}
    for kind, key, body in (storage.Volume, "v", volume), (storage.Claim, "default/c", claim):
        cloud.plan.planner.set_storage(kind, key, msgspec.convert(body, kind))
    spec = {"nodeSelector": {"disk": "ssd"}, "tolerations": [toleration]}
    spec["volumes"] = [{"name": "data", "persistentVolumeClaim": {"claimName": "c"}}]
    [stand_in] = asked_for(pod("p", gpu=1, spec=spec), cloud=cloud).values()
    rules = requirements_of(stand_in)
    assert (rules["disk", "In"], rules[ZONE, "In"]) == (["ssd"], ["b"])
    assert toleration in stand_in["spec"]["tolerations"]


def test_the_stand_ins_of_pods_that_avoid_each_other_do_so_too():
    labels = {name: {"app": "web", "statefulset.kubernetes.io/pod-name": name} for name in "ab"}
    replicas = [pod(n, gpu=1, labels=labels[n], spec=apart("app", "web")) for n in "ab"]
    first, second = asked_for(*replicas).values()
    theirs, peers = terms_of(first, "podAntiAffinity")
    assert (theirs["namespaces"], peers["topologyKey"]) == (("default",), HOSTNAME)
    [selector] = peers["labelSelector"]["matchExpressions"]
    assert second["metadata"]["labels"] == {selector["key"]: selector["values"][0]}


def test_no_node_comes_in_a_zone_that_is_too_full_for_a_pods_spread():
    cloud = Cloud([A100])
    cloud.add(in_zone(A100, "a"))
    full = cloud.add(in_zone(A100, "b"))
    asked_for(whole("other", 2, spec={"nodeSelector": {HOSTNAME: full}}), cloud=cloud)
    replicas = [pod(n, gpu=1, labels={"app": "web"}, spec=spread("app", "web", ZONE)) for n in "ab"]
    assert requirements_of(asked_for(*replicas, cloud=cloud)["b"])[ZONE, "NotIn"] == ["a"]


@pytest.mark.parametrize("cpus", [[1], [1, 1, 2]], ids=["for one pod", "for three that share it"])
def test_a_claim_brings_one_node_whose_gpus_hold_it(cpus):
    world, outlooks = World(autoscaling=settings([T4, A100])), []
    try:
        world.claim("c", dra.devices(dra.gpus(), memory="40Gi"))
        world.submit(*(dra.naming(member(f"p{n}", cpu=cpu), "c") for n, cpu in enumerate(cpus)))
        world.run()
        world.planner.review_scale(outlooks.append)
    finally:
        stop_all()
    [stand_in] = outlooks[0].stand_ins
    assert (stand_in.templates, dict(stand_in.resources)[names.MEMORY]) == ((A100.name,), 40 << 30)


def test_a_pod_on_which_the_review_fails_keeps_no_node_from_the_others():
    def of_pod(request):
        assert request.pods[0].name != "odd"
        return []

    cloud, outlooks = Cloud(), []
    cloud.plan.submit(pod("odd", memory=GIB), pod("p", gpu=1))
    cloud.plan.run()
    with mock.patch.object(unmade, "pods_of", of_pod):
        cloud.plan.planner.review_scale(outlooks.append)
    assert ([each.pod for each in outlooks[0].stand_ins], bool(outlooks[0].error)) == (["p"], True)


def test_a_template_that_is_wrong_costs_one_node_and_not_one_after_another():
    cloud = Cloud([A100])
    cloud.really[A100.name] = Kind(msgspec.structs.replace(A100.template, memory_mib=40_000))
    cloud.plan.submit(pod("p", memory=60 * GIB))
    cloud.run(PATIENCE_S, every_s=60)
    assert (cloud.came, cloud.machines) == ([[A100.name]], {})


def test_one_queues_backlog_leaves_stand_ins_for_the_others():
    cloud = Cloud([A100])
    for queue in "flood", "small":
        cloud.plan.add_queue(queue)
    flood = (in_queue(whole(f"p{n}"), "flood") for n in range(MOST_STAND_INS_OF_A_QUEUE + 5))
    asked = asked_for(*flood, in_queue(whole("late"), "small"), cloud=cloud)
    assert (len(asked), "late" in asked) == (MOST_STAND_INS_OF_A_QUEUE + 1, True)
