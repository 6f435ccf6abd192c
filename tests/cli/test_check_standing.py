"""The queue, the gang and the priority that `vgpu check` prints."""

import json

import pytest

from tests.cli.test_check import check

GPU = {"name": "c", "resources": {"limits": {"nvidia.com/gpu": 1}}}
KAI = {"schedulerName": "kai-scheduler"}


def thing(api_version, kind, name, labels=None, annotations=None, **fields):
    metadata = {"name": name, "labels": labels, "annotations": annotations}
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def template(labels=None, **spec):
    return {"metadata": {"labels": labels}, "spec": {"containers": [GPU], **spec}}


def pod(labels=None, **spec):
    return thing("v1", "Pod", "p", labels, spec=template(**spec)["spec"])


def queue(name, **spec):
    return thing("vgpu.io/v1alpha1", "VGPUQueue", name, spec=spec)


def priority_class(name, value, **fields):
    return thing("scheduling.k8s.io/v1", "PriorityClass", name, value=value, **fields)


def volcano_group(**spec):
    return thing("scheduling.volcano.sh/v1beta1", "PodGroup", "g", spec=spec)


def owned(body, api_version, kind, name):
    body["metadata"]["ownerReferences"] = [
        {"apiVersion": api_version, "kind": kind, "name": name, "uid": "u"}
    ]
    return body


def run(*objects, flags=()):
    return check(*flags, stdin="".join(map(json.dumps, objects)))


TEAM = thing("v1", "Namespace", "default", {"vgpu.io/queue": "team"})
MEMBER = pod({"scheduling.k8s.io/group-name": "g"})
KAI_KEYS = {"kai.scheduler/queue": "a"}, {"kai.scheduler/batch-min-member": "3"}
RAY = {
    "headGroupSpec": {"template": template(**KAI)},
    "workerGroupSpecs": [{"groupName": "w", "minReplicas": 2, "template": template(**KAI)}],
}
TF = {"runPolicy": {"schedulingPolicy": {"queue": "a"}}, "Worker": {"template": template()}}
JOBS = [{"name": "w", "replicas": 2, "template": {"spec": {"parallelism": 3}}}]
JOBS[0]["template"]["spec"]["template"] = template(**KAI)
CASES = {
    "nothing said": ([pod()], "default - 0"),
    "the namespace's queue": ([pod(), TEAM], "team - 0"),
    "a class": ([pod(priorityClassName="hi"), priority_class("hi", 9)], "default - hi(9)"),
    "a class that is not given": ([pod(priorityClassName="hi")], "default - hi(?)"),
    "the default class": (
        [pod(), priority_class("all", 2, globalDefault=True)],
        "default - all(2)",
    ),
    "a PodGroup": (
        [
            MEMBER,
            volcano_group(minMember=4, queue="a", priorityClassName="hi"),
            priority_class("hi", 9),
        ],
        "a g(4) hi(9)",
    ),
    "a PodGroup's default queue": ([MEMBER, volcano_group(queue="default"), TEAM], "team g(1) 0"),
    "a PodGroup that is not given": ([MEMBER], "default g(?) 0"),
    "Volcano's Job": (
        [
            thing(
                "batch.volcano.sh/v1alpha1",
                "Job",
                "j",
                spec={
                    "queue": "a",
                    "tasks": [{"name": "w", "replicas": 3, "template": template()}],
                },
            )
        ],
        "a j(3) 0",
    ),
    "KAI's keys on a Job": (
        [thing("batch/v1", "Job", "j", *KAI_KEYS, spec={"template": template(**KAI)})],
        "a j(3) train(?)",
    ),
    "KAI's keys in a CronJob": (
        [
            thing(
                "batch/v1",
                "CronJob",
                "j",
                spec={
                    "jobTemplate": {
                        "metadata": {"labels": KAI_KEYS[0], "annotations": KAI_KEYS[1]},
                        "spec": {"template": template(**KAI)},
                    }
                },
            )
        ],
        "a j(3) train(?)",
    ),
    "KAI's class for a Deployment": (
        [
            thing("apps/v1", "Deployment", "d", spec={"template": template(**KAI)}),
            priority_class("inference", 125),
        ],
        "default - inference(125)",
    ),
    "KAI's keys on the owner of a pod": (
        [owned(pod(**KAI), "batch/v1", "Job", "j"), thing("batch/v1", "Job", "j", *KAI_KEYS)],
        "a j(3) train(?)",
    ),
    "a RayJob": (
        [thing("ray.io/v1", "RayJob", "r", KAI_KEYS[0], spec={"rayClusterSpec": RAY})],
        "a r(3) train(?)",
    ),
    "a JobSet": (
        [thing("jobset.x-k8s.io/v1alpha2", "JobSet", "s", spec={"replicatedJobs": JOBS})],
        "default s(6) train(?)",
    ),
    "a LeaderWorkerSet": (
        [
            thing(
                "leaderworkerset.x-k8s.io/v1",
                "LeaderWorkerSet",
                "l",
                spec={"leaderWorkerTemplate": {"size": 4, "workerTemplate": template()}},
            )
        ],
        "default l-0(4) 0",
    ),
    "Kueue's queue": (
        [
            thing(
                "batch/v1",
                "Job",
                "j",
                {"kueue.x-k8s.io/queue-name": "a"},
                spec={"template": template()},
            ),
            queue("a"),
        ],
        "a - 0",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_pod_stands_where_the_inputs_put_it(case):
    objects, expected = CASES[case]
    code, output = run(*objects)
    assert code == 0, output
    assert {" ".join(row.split()[-3:]) for row in output.splitlines()[1:]} == {expected}


def test_programs_get_the_same():
    _, output = run(*CASES["a PodGroup"][0], flags=["-o", "json"])
    [found] = json.loads(output)["pods"]
    expected = {"queue": "a", "gang": "g", "gangMin": 4, "priorityClass": "hi", "priority": 9}
    assert expected.items() <= found.items()


@pytest.mark.parametrize(
    ("objects", "code", "words"),
    [
        ([pod({"vgpu.io/queue": "default"}), TEAM], 1, "may not use queue default"),
        ([pod({"vgpu.io/queue": "a"}), TEAM], 0, "may not use queue a"),
        ([pod({"vgpu.io/queue": "a"}), queue("a", namespaces=["b"])], 1, "closed to namespace"),
        ([pod({"vgpu.io/queue": "a"}), queue("b")], 0, "no VGPUQueue a is among the inputs"),
        ([pod({"vgpu.io/queue": "a"}), queue("a"), queue("b", parent="a")], 0, "it has children"),
        ([MEMBER, volcano_group(networkTopology={"mode": "hard"})], 1, "spec.networkTopology"),
        ([owned(pod(**KAI), "batch/v1", "Job", "j")], 0, "its Job j may change its gang"),
        ([thing("kubeflow.org/v1", "TFJob", "t", spec=TF)], 0, "runs with gang scheduling"),
        ([pod(), queue("a", weight="much")], 1, "VGPUQueue/a is not valid"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_keeps_a_pod_from_its_queue_or_gang_is_named(objects, code, words):
    result = run(*objects)
    assert (result[0], words in result[1]) == (code, True), result


def test_objects_without_a_namespace_are_in_the_one_that_is_named():
    objects = pod({"vgpu.io/queue": "a"}), queue("a", namespaces=["b"])
    assert run(*objects, flags=["-n", "b"])[0] == 0
