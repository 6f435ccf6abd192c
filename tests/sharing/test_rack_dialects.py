"""Other projects' words for a rack: on pods, on owners and on PodGroups."""

import json

import pytest

from tests.sharing.test_owners import JOBSET, kais, owned, owner
from tests.sharing.test_pod_groups import native, task
from tests.sharing.test_racks import add_racks, racked, racks_of
from tests.support import builders
from vgpu_api.errors import InvalidError
from vgpu_operator.parsing.conventions import KAI, KUBERNETES, VOLCANO

KUEUES = {"kueue.x-k8s.io/podset-required-topology": "rack"}


def koordinators(*rules, **more):
    strategy = [{"layer": layer, "strategy": f"{how}Gather", **more} for layer, how in rules]
    spec = json.dumps({"gatherStrategy": strategy})
    return {"gang.scheduling.koordinator.sh/network-topology-spec": spec}


def kueues(name, by=None, labels=None, keys=KUEUES):
    manifest = builders.pod(name, annotations=dict(keys), gpu=1)
    return owned(manifest, by, labels) if by else manifest


def check_level(plan, gang, *, is_required):
    """Of two gangs of three, the first takes the one rack that holds it."""
    add_racks(plan, a=2, b=3, c=1)
    plan.submit(*gang("g"))
    assert racks_of(plan.run()) == {"b": 3}
    plan.submit(*gang("h"))
    assert racks_of(plan.run()) == ({} if is_required else {"a": 2, "c": 1})


@pytest.mark.parametrize(
    ("keys", "is_required"),
    [
        (KUEUES, True),
        ({"kueue.x-k8s.io/podset-preferred-topology": "rack"}, False),
        ({"kai.scheduler/topology-required-placement": "rack"}, True),
        ({"kai.scheduler/topology-preferred-placement": "rack"}, False),
        (koordinators(("rack", "Must"), ("ClusterTopologyLayer", "Must")), True),
        (koordinators(("rack", "Prefer")), False),
    ],
)
def test_a_level_on_a_pod_holds(plan, keys, is_required):
    check_level(plan, lambda name: racked(3, keys, name), is_required=is_required)


@pytest.mark.parametrize(
    ("convention", "spec", "is_required"),
    [
        (VOLCANO, {"networkTopology": {"highestTierName": "rack"}}, True),
        (VOLCANO, {"networkTopology": {"mode": "soft", "highestTierName": "rack"}}, False),
        (KAI, {"topologyConstraint": {"topology": "t", "requiredTopologyLevel": "rack"}}, True),
        (KAI, {"topologyConstraint": {"preferredTopologyLevel": "rack"}}, False),
    ],
)
def test_a_level_on_a_podgroup_holds(plan, convention, spec, is_required):
    def gang(name):
        return [task(f"{name}{n}", name, convention=convention, gpu=1) for n in range(3)]

    plan.set_groups(convention.group, **dict.fromkeys("gh", spec | {"minMember": 3}))
    check_level(plan, gang, is_required=is_required)


@pytest.mark.parametrize(
    ("policy", "racks"), [({"gang": {"minCount": 3}}, {}), ({"basic": {}}, {"b": 2})]
)
def test_kubernetes_own_podgroup_shares_a_rack_with_either_policy(plan, policy, racks):
    add_racks(plan, a=1, b=2)
    spec = {"schedulingPolicy": policy, "schedulingConstraints": {"topology": [{"key": "rack"}]}}
    plan.set_groups(KUBERNETES.group, g=spec)
    plan.submit(*(native(name, gpu=1) for name in "xyz"))
    assert racks_of(plan.run()) == racks


def test_a_kai_job_with_a_level_is_one_group_and_its_pods_are_told_how_that_was_read(plan):
    add_racks(plan, a=2, b=3, c=4)
    keys = {"kai.scheduler/topology": "t", "kai.scheduler/topology-required-placement": "rack"}
    plan.add_owner(job := owner("Job", "job", {"parallelism": 3}, annotations=keys))
    placed = {name: plan.place(kais(name, job, gpu=1)) for name in "xyz"}
    assert racks_of(placed) == {"b": 3}
    assert "does not read KAI's Topology" in placed["x"].membership.topology.caveat


def test_a_level_that_is_only_a_name_in_kais_topology_says_so(plan):
    add_racks(plan, a=2)
    plan.submit(*racked(2, {"kai.scheduler/topology-required-placement": "shelf"}))
    assert not plan.run()
    assert "takes the level shelf for the key of a node label" in plan.diagnoses["g0"].message


WORKERS = {"name": "w", "replicas": 1, "template": {"spec": {"parallelism": 2}}}
ROLES = {"Master": {"replicas": 1}, "Worker": {"replicas": 2}}


@pytest.mark.parametrize(
    ("kind", "spec", "labels"),
    [
        ("Job", {"parallelism": 2}, {}),
        (
            "JobSet",
            {"replicatedJobs": [{"name": "l"}, WORKERS]},
            {f"{JOBSET}/replicatedjob-name": "w"},
        ),
        (
            "PyTorchJob",
            {"pytorchReplicaSpecs": ROLES},
            {"training.kubeflow.org/replica-type": "worker"},
        ),
        ("MPIJob", {"mpiReplicaSpecs": ROLES}, {"training.kubeflow.org/job-role": "worker"}),
        (
            "RayCluster",
            {"workerGroupSpecs": [{"groupName": "w", "replicas": 2}]},
            {"ray.io/group": "w"},
        ),
    ],
)
def test_the_pods_of_a_template_with_kueues_level_start_as_one_in_one_rack(
    plan, kind, spec, labels
):
    add_racks(plan, a=1, b=2, c=3)
    plan.add_owner(made_by := owner(kind, "o", spec))
    assert not plan.place(kueues("x", made_by, labels))
    plan.submit(kueues("y", made_by, labels))
    assert racks_of(plan.run()) == {"b": 2}
    plan.remove("y")
    assert plan.successor().place(kueues("z", made_by, labels)).node[0] == "b"


def test_each_template_with_kueues_level_has_a_rack_of_its_own(plan):
    add_racks(plan, a=1, b=2)
    plan.add_owner(job := owner("PyTorchJob", "o", {"pytorchReplicaSpecs": ROLES}))
    for name, role in zip("xyz", ("master", "worker", "worker"), strict=True):
        plan.submit(kueues(name, job, {"training.kubeflow.org/replica-type": role}))
    assert racks_of(plan.run()) == {"a": 1, "b": 2}


@pytest.mark.parametrize("made_by", [None, owner("ReplicaSet", "web")])
def test_as_in_kueue_a_bare_pod_or_a_deployments_needs_only_a_node_with_the_label(plan, made_by):
    add_racks(plan, a=1, b=1)
    plan.add_node("unlabelled", 1000)
    plan.submit(*(kueues(name, made_by) for name in "xyz"))
    assert racks_of(plan.run()) == {"a": 1, "b": 1}


@pytest.mark.parametrize(
    ("manifest", "words"),
    [
        (racked(1, koordinators(("zone", "Prefer"), ("rack", "Prefer")))[0], "one preferred level"),
        (racked(1, koordinators(("rack", "Must"), podCountMultiple=2))[0], "podCountMultiple"),
        (racked(1, koordinators(("rack", "Never")))[0], "write MustGather or PreferGather"),
        (racked(1, dict.fromkeys(koordinators(), "{"))[0], "network-topology-spec cannot be read"),
        (racked(1, KUEUES | {"vgpu.io/gang-topology": "zone"})[0], "one required level"),
        (kueues("p", owner("Workflow", "w")), "podset-required-topology needs a gang"),
        (
            kueues("p", owner("Job", "j"), keys=KUEUES | {"kueue.x-k8s.io/podset-group-name": "g"}),
            "podset-group-name needs a gang",
        ),
    ],
)
def test_what_is_not_one_level_of_one_gang_is_refused_by_name(plan, manifest, words):
    with pytest.raises(InvalidError, match=words):
        plan.submit(manifest)
