"""What `vgpu check` says of a gang's rack."""

import json

import pytest

from tests.cli.test_check_standing import KAI, MEMBER, run, template, thing, volcano_group

RACK = "example.com/rack"
KUEUES = {"kueue.x-k8s.io/podset-required-topology": RACK}
OURS = {"vgpu.io/gang-topology": RACK}


def annotated(annotations, labels=None):
    return template() | {"metadata": {"labels": labels, "annotations": annotations}}


def job(pods, annotations=None):
    spec = {"parallelism": 3, "template": pods}
    return thing("batch/v1", "Job", "j", annotations=annotations, spec=spec)


def volcano_job(task=None, **spec):
    tasks = [{"name": "w", "replicas": 3, "template": template(), **(task or {})}]
    return thing("batch.volcano.sh/v1alpha1", "Job", "j", spec={"tasks": tasks, **spec})


PYTORCH = {"pytorchReplicaSpecs": {"Worker": {"replicas": 3, "template": annotated(KUEUES)}}}
RAY = {"workerGroupSpecs": [{"groupName": "w", "replicas": 3, "template": annotated(KUEUES)}]}
KAIS = {"kai.scheduler/topology-required-placement": RACK, "kai.scheduler/batch-min-member": "3"}


@pytest.mark.parametrize(
    "objects",
    [
        [job(annotated(KUEUES))],
        [job(template(**KAI), KAIS)],
        [thing("kubeflow.org/v1", "PyTorchJob", "t", spec=PYTORCH)],
        [thing("ray.io/v1", "RayCluster", "r", spec=RAY)],
        [volcano_job(networkTopology={"highestTierName": RACK})],
        [MEMBER, volcano_group(minMember=3, networkTopology={"highestTierName": RACK})],
    ],
    ids=lambda objects: objects[-1]["apiVersion"],
)
def test_a_translated_level_is_shown_with_its_gang(objects):
    code, output = run(*objects, flags=["-o", "json"])
    [found] = json.loads(output)["pods"]
    assert (code, found["placement"], found["gangMin"], found["warnings"]) == (0, OURS, 3, [])


GANG = annotated({"vgpu.io/gang-min": "3"}, {"vgpu.io/gang": "g"})
DEPLOYMENT = thing("apps/v1", "Deployment", "d", annotations=OURS, spec={"template": GANG})


@pytest.mark.parametrize(
    ("manifest", "code", "words"),
    [
        (volcano_job(networkTopology={"highestTierAllowed": 1}), 1, "spec.networkTopology"),
        (volcano_job({"partitionPolicy": {"partitionSize": 2}}), 1, "spec.subGroupPolicy"),
        (volcano_job(networkTopology={"mode": "soft"}), 0, "ignores spec.networkTopology"),
        (volcano_job(networkTopology={"highestTierName": "leaf"}), 0, "takes the level leaf"),
        (job(template(), OURS), 0, "has no effect on a Job; put it in the pod template"),
        (DEPLOYMENT, 0, "has no effect on a Deployment"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_level_that_would_not_hold_is_named_once(manifest, code, words):
    result = run(manifest)
    assert (result[0], result[1].count(words)) == (code, 1), result
