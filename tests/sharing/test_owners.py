"""Gangs, queues and priorities that depend on a pod's owners."""

import pytest

from tests.sharing.builders import member
from tests.support import builders, chart
from vgpu_api.client.failures import KubeError
from vgpu_operator.core.model.reasons import Code
from vgpu_operator.parsing import owners

LWS, JOBSET = "leaderworkerset.sigs.k8s.io", "jobset.sigs.k8s.io"
EXCLUSIVE_JOBS = {"alpha.jobset.sigs.k8s.io/exclusive-topology": "rack"}
VERSIONS = {kind.kind: f"{kind.api_group}/v1" for kind in owners.KINDS} | {"CronJob": "batch/v1"}


def owner(kind, name, spec=None, *, above=None, **metadata):
    metadata |= {"name": name, "uid": f"{name}-{kind}"}
    body = {"apiVersion": VERSIONS[kind], "kind": kind, "metadata": metadata, "spec": spec or {}}
    return owned(body, above) if above else body


def owned(manifest, by, labels=None):
    reference = {key: by[key] for key in ("apiVersion", "kind")} | {"controller": True}
    reference |= {key: by["metadata"][key] for key in ("name", "uid")}
    manifest["metadata"]["ownerReferences"] = [reference]
    manifest["metadata"].setdefault("labels", {}).update(labels or {})
    return manifest


def kais(name, by, labels=None, **limits):
    """As the webhook leaves a pod that was written for KAI."""
    asked = '{"v":1,"dialects":[],"schedulerName":"kai-scheduler","containers":{},"annotations":{}}'
    return owned(builders.pod(name, annotations={"vgpu.io/asked": asked}, **limits), by, labels)


def after(plan, seconds):
    plan.now += seconds
    return plan.settle()


def ray(plan, workers, **metadata):
    groups = [{"groupName": "w", "replicas": workers, "minReplicas": workers}]
    plan.add_owner(cluster := owner("RayCluster", "ray", {"workerGroupSpecs": groups}, **metadata))
    head = kais("head", cluster, {"ray.io/group": "headgroup"}, cpu=1)
    return [head, *(kais(f"w{n}", cluster, {"ray.io/group": "w"}, gpu=1) for n in range(workers))]


def test_a_ray_cluster_too_large_for_its_owners_queue_gets_nothing_until_all_fits(plan):
    plan.add_node("n", 1000, 1000, 1000)
    plan.add_queue("team", limit=2)
    plan.submit(*ray(plan, 3, labels={"kai.scheduler/queue": "team"}))
    assert not plan.run()
    assert {each.code for each in plan.diagnoses.values()} == {Code.OVER_LIMIT}
    plan.add_queue("team", limit=3)
    assert [each.queue for each in plan.run().values()] == ["team"] * 4


def test_an_owner_that_is_edited_while_its_pods_wait_is_read_again(plan):
    plan.add_node("n", 1000)
    plan.submit(*ray(plan, 2))
    assert not plan.run()
    plan.api.owners["rayclusters/ray"]["spec"]["workerGroupSpecs"][0]["minReplicas"] = 1
    plan.run()
    after(plan, 3)
    assert after(plan, 3).keys() | plan.view.allocations.keys() == {"head", "w0"}


def test_a_new_leader_evicts_an_inferred_gang_whole(plan):
    plan.add_node("n", 1000, 1000)
    plan.submit(*ray(plan, 2))
    plan.run()
    plan = plan.successor()
    plan.submit(member("urgent", priority=10, gpu=1))
    plan.run()
    assert sorted(plan.evicted) == ["head", "w0", "w1"]


@pytest.mark.parametrize(
    ("workload", "size"),
    [
        (owner("Job", "o", annotations={"kai.scheduler/batch-min-member": "3"}), 3),
        (owner("Job", "o"), 1),
        (owner("TFJob", "o", {"tfReplicaSpecs": {"PS": {}, "Worker": {"replicas": 2}}}), 3),
        (
            owner(
                "PyTorchJob",
                "o",
                {
                    "pytorchReplicaSpecs": {"Worker": {"replicas": 8}},
                    "elasticPolicy": {"minReplicas": 2},
                    "runPolicy": {"schedulingPolicy": None},
                },
            ),
            2,
        ),
        (owner("Revision", "o", annotations={"autoscaling.knative.dev/min-scale": "2"}), 2),
        (owner("StatefulSet", "o", {"podManagementPolicy": "Parallel"}), 1),
    ],
)
def test_each_kind_of_owner_gives_the_gang_that_kai_sees(plan, workload, size):
    plan.add_node("n", *[1000] * 4)
    plan.add_owner(workload)
    plan.submit(*(kais(f"p{n}", workload, gpu=1) for n in range(1, size)))
    assert not plan.run()
    plan.submit(kais("last", workload, gpu=1))
    assert len(plan.run()) == size


def deployment(plan, name, **metadata):
    top = owner("Deployment", name, **metadata)
    plan.add_owner(top)
    plan.add_owner(replicas := owner("ReplicaSet", name, above=top))
    return replicas


def test_a_deployment_of_kais_is_inference_and_stays_within_the_guarantee(plan):
    plan.add_node("n", 1000, 1000)
    plan.add_queue("team", guaranteed=1)
    plan.planner.set_priority_classes({"train": 50, "inference": 125})
    serving = deployment(plan, "serving", labels={"kai.scheduler/queue": "team"})
    plan.submit(*(kais(name, serving, {"kai.scheduler/queue": "x"}, gpu=1) for name in "ab"))
    assert plan.run().keys() == {"a"}
    labels = {"kai.scheduler/queue": "team", "priorityClassName": "train"}
    assert plan.place(kais("c", deployment(plan, "batch", labels=labels), gpu=1))


def test_kais_default_priority_evicts_no_pod_of_another_scheduler(plan):
    plan.add_node("n", 1000, allocatable={"cpu": "4"})
    plan.planner.set_priority_classes({"train": 50})
    plan.add_running(builders.pod("web", cpu=4, spec={"schedulerName": "default-scheduler"}), "n")
    plan.add_owner(job := owner("Job", "job"))
    assert not plan.place(kais("p", job, gpu=1, cpu=1))
    assert plan.evicted == []


def test_a_constraint_on_the_owner_is_refused_by_name(plan):
    plan.add_node("n", 1000)
    key = "kai.scheduler/segment-topology-required-placement"
    plan.add_owner(job := owner("Job", "job", annotations={key: "rack"}))
    assert not plan.place(kais("p", job, gpu=1))
    assert f"Job job: annotation {key}" in plan.diagnoses["p"].message


def test_an_owner_that_cannot_be_read_holds_up_only_its_own_pods_and_only_for_now(plan):
    plan.add_node("n", 1000, 1000)
    plan.add_owner(good := owner("Job", "good"))
    plan.api.owners["jobs/bad"] = KubeError(500, "conversion failed")
    plan.submit(kais("a", bad := owner("Job", "bad"), gpu=1), kais("b", good, gpu=1))
    assert plan.run().keys() == {"b"}
    assert "conversion failed" in plan.diagnoses["a"].message
    plan.add_owner(bad)
    assert after(plan, 3).keys() == {"a"}


def test_volcano_takes_a_deployments_gang_from_its_annotations(plan):
    plan.add_node("n", 1000, 1000)
    notes = {"scheduling.volcano.sh/group-min-member": "2"}
    plan.add_owner(replicas := owner("ReplicaSet", "r", annotations=notes))
    plan.handlers.schedulers |= {"volcano"}
    a, b = (owned(member(n, gpu=1, spec={"schedulerName": "volcano"}), replicas) for n in "ab")
    assert not plan.place(a)
    plan.submit(b)
    assert len(plan.run()) == 2


def test_overlapping_runs_of_a_cronjob_are_gangs_of_their_own(plan):
    plan.add_node("n", 1000, 1000, 1000)
    for run in "12":
        plan.add_owner(job := owner("Job", f"cron-{run}", above=owner("CronJob", "cron")))
        plan.submit(*(owned(member(f"{run}{n}", gang="g", size=2, gpu=1), job) for n in "ab"))
    assert plan.run().keys() == {"1a", "1b"}
    plan.remove("1a")
    plan.remove("1b")
    assert plan.run().keys() == {"2a", "2b"}


def lws_pod(name, index, size=3, **annotations):
    labels = {f"{LWS}/name": "set", f"{LWS}/group-key": name, f"{LWS}/worker-index": str(index)}
    notes = {f"{LWS}/size": str(size), **annotations}
    return builders.pod(f"{name}{index}", gpu=1, labels=labels, annotations=notes)


@pytest.mark.parametrize(
    "workload",
    [
        owner("LeaderWorkerSet", "set", {"startupPolicy": "LeaderReady"}),
        owner("LeaderWorkerSet", "set", annotations={f"{LWS}/exclusive-topology": "rack"}),
    ],
)
def test_a_leader_goes_alone_where_its_workers_come_later_and_they_go_together(plan, workload):
    plan.add_node("n", 1000, 1000, 1000)
    plan.add_owner(workload)
    assert plan.place(lws_pod("g", 0))
    assert not plan.place(lws_pod("g", 1))
    after(plan, 600)
    plan.submit(lws_pod("g", 2))
    assert plan.run().keys() == {"g1", "g2"}


def test_two_leaders_that_leave_no_room_for_either_group_do_not_wait_for_ever(plan):
    plan.add_node("n", 1000, 1000, 1000)
    plan.add_owner(owner("LeaderWorkerSet", "set", {"startupPolicy": "LeaderReady"}))
    plan.submit(lws_pod("a", 0), lws_pod("b", 0))
    plan.run()
    plan.submit(*(lws_pod(name, index) for name in "ab" for index in (1, 2)))
    assert not plan.run()
    assert after(plan, 61).keys() == {"a1", "a2"}
    assert plan.evicted == ["b0"]


def test_a_statefulset_that_starts_in_order_is_never_waited_for(plan):
    plan.add_node("n", 1000, 1000, 1000)
    plan.add_owner(ordered := owner("StatefulSet", "s", {"podManagementPolicy": "OrderedReady"}))
    for index in "012":
        labels = {"apps.kubernetes.io/pod-index": index}
        assert plan.place(owned(member(f"s{index}", gang="g", size=3, gpu=1), ordered, labels))
        after(plan, 600)
    assert plan.evicted == []


def test_mpi_workers_do_not_wait_for_a_launcher_that_waits_for_them(plan):
    plan.add_node("n", 1000, 1000)
    spec = {
        "launcherCreationPolicy": "WaitForWorkersReady",
        "mpiReplicaSpecs": {"Launcher": {}, "Worker": {"replicas": 2}},
    }
    plan.add_owner(mpi := owner("MPIJob", "mpi", spec))
    assert not plan.place(owned(member("w0", gang="g", size=3, gpu=1), mpi))
    assert plan.place(owned(member("w1", gang="g", size=3, gpu=1), mpi))
    after(plan, 600)
    assert plan.evicted == []


def replicated(name, replicas, pods, *needs):
    template = {"parallelism": pods, "template": {"metadata": {"labels": {"vgpu.io/gang": "g"}}}}
    depends = [{"name": each, "status": "Ready"} for each in needs]
    return {
        "name": name,
        "replicas": replicas,
        "template": {"spec": template},
        "dependsOn": depends,
    }


@pytest.mark.parametrize(
    ("spec", "notes", "waves"),
    [
        ({"replicatedJobs": [replicated("a", 2, 2)]}, {}, ["a00 a01 a10 a11"]),
        ({"replicatedJobs": [replicated("a", 2, 2)]}, EXCLUSIVE_JOBS, ["a00 a10", "a01 a11"]),
        (
            {
                "replicatedJobs": [
                    replicated("a", 1, 1),
                    replicated("b", 1, 1),
                    replicated("c", 1, 2, "a"),
                ]
            },
            {},
            ["a00 b00", "c00 c01"],
        ),
        (
            {
                "replicatedJobs": [replicated("a", 1, 2), replicated("b", 1, 2)],
                "startupPolicy": {"startupPolicyOrder": "InOrder"},
            },
            EXCLUSIVE_JOBS,
            ["a00", "a01", "b00", "b01"],
        ),
    ],
)
@pytest.mark.parametrize("declared", [True, False])
def test_each_wave_of_a_jobset_is_bound_as_soon_as_it_is_whole(plan, spec, notes, waves, declared):
    plan.add_node("n", *[1000] * 4)
    plan.add_owner(jobset := owner("JobSet", "js", spec, annotations=notes))
    for wave in map(str.split, waves):
        for name in wave:
            assert not plan.run()
            labels = {
                f"{JOBSET}/jobset-name": "js",
                f"{JOBSET}/replicatedjob-name": name[0],
                f"{JOBSET}/job-index": name[1],
                "batch.kubernetes.io/job-completion-index": name[2],
            }
            pod = member(name, gang="g", size=4, gpu=1) if declared else kais(name, jobset, gpu=1)
            pod["metadata"]["annotations"] |= notes
            plan.submit(owned(pod, jobset, labels))
        assert sorted(plan.run()) == wave
        after(plan, 600)
    assert plan.evicted == []


def test_the_chart_lets_the_operator_read_every_kind_of_owner():
    roles = chart.plain_objects("ClusterRole")
    [role] = (each for each in roles if each["metadata"]["name"] == "vgpu-operator")
    readable = {
        (group, resource)
        for rule in role["rules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        if "get" in rule["verbs"] and group != "resource.k8s.io"
    }
    assert readable == {(kind.api_group, kind.plural) for kind in owners.KINDS}
