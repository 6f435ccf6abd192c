"""Whatever an owner or a PodGroup says, its pods are placed or told why not."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.parsers import models, strategies
from tests.support.builders import pod
from tests.support.planning import Plan
from vgpu_api import names
from vgpu_api.errors import InvalidError
from vgpu_operator.parsing import conventions, groups, owners, topologies, workloads

ROLES = "a", "b", "Worker", "Master", "launcher", "0", "1", "2"
WORDS = (
    *ROLES,
    *("OrderedReady", "LeaderReady", "InOrder", "WaitForWorkersReady", "rack", "soft", "Never"),
    *("highestTierName", "requiredTopologyLevel", "topology", "key", "cpu", names.GPU),
)
KEYS = [
    workloads.KAI_MIN_MEMBER,
    workloads.KUBEFLOW_ROLE,
    workloads.MPI_ROLE,
    workloads.RAY_GROUP,
    f"{workloads.JOBSET}/replicatedjob-name",
    f"{workloads.JOBSET}/replicatedjob-replicas",
    f"{workloads.LWS}/exclusive-topology",
    "alpha.jobset.sigs.k8s.io/exclusive-topology",
    "apps.kubernetes.io/pod-index",
    "autoscaling.knative.dev/min-scale",
    "batch.kubernetes.io/job-completion-index",
    topologies.KUEUE[0],
]
KINDS = list({each.model: each for each in reversed(owners.KINDS[1:])}.values())
DECLARATIONS = [
    {"kai.scheduler/queue": "default"},
    {names.GANG_MIN: "2"},
    {topologies.KUEUE[0]: "kubernetes.io/hostname"},
]
keys = st.dictionaries(st.sampled_from(KEYS), st.sampled_from(ROLES) | models.words, max_size=2)


def owner_of(kind, document):
    metadata = document.get("metadata", {}) | {"name": "o", "uid": "o"}
    return document | {
        "apiVersion": f"{kind.api_group}/v1",
        "kind": kind.kind,
        "metadata": metadata,
    }


def owned(owner, annotations):
    reference = {key: owner[key] for key in ("apiVersion", "kind")} | {"name": "o", "uid": "o"}
    labels = {names.GANG: "g"} if names.GANG_MIN in annotations else {}
    manifest = pod("p", memory=1000, annotations=annotations, labels=labels)
    manifest["metadata"]["ownerReferences"] = [reference | {"controller": True}]
    return manifest


def decide(plan, manifest):
    """Returns why it waits, if it does. Another pod must be bound all the same."""
    plan.add_node("n", 81_400, 81_400)
    with contextlib.suppress(InvalidError):
        plan.submit(manifest)
    plan.run()
    assert plan.place(pod("other", memory=1000))
    return "" if "nodeName" in plan.manifests["p"]["spec"] else plan.diagnoses["p"].text


@pytest.mark.parametrize("kind", KINDS, ids=lambda each: each.kind)
def test_a_pod_of_any_owner_is_bound_or_told_why_not(kind, caplog):
    outcomes = set()
    metadata = st.fixed_dictionaries({"annotations": keys})

    @settings(max_examples=30)
    @given(
        models.documents(kind.model, *WORDS, metadata=metadata), st.sampled_from(DECLARATIONS), keys
    )
    def check(document, declaration, more):
        (plan := Plan()).add_owner(owner := owner_of(kind, document))
        outcomes.add(bool(decide(plan, owned(owner, declaration | more))))
        assert "Traceback" not in caplog.text

    check()
    assert outcomes == {True, False}


@settings(max_examples=150)
@given(
    st.sampled_from([each for each in conventions.CONVENTIONS if each.group]),
    st.lists(
        models.documents(groups._Spec, *WORDS, *strategies._RESOURCES), min_size=1, max_size=1
    ),
    st.sets(st.sampled_from(groups._Spec.__struct_encode_fields__), max_size=3),
)
def test_a_pod_of_any_group_is_bound_or_told_why_not(convention, specs, fields):
    """Most fields are refused by name, so a few at a time get further."""
    plan, [spec] = Plan(), specs
    plan.set_groups(convention.group, g={key: spec[key] for key in fields & spec.keys()})
    decide(plan, pod("p", memory=1000, annotations={convention.gang[0]: "g"}))


def jobset(*jobs, **spec):
    kind = next(each for each in KINDS if each.kind == "JobSet")
    return owner_of(kind, {"spec": {"replicatedJobs": list(jobs), **spec}})


def test_a_jobset_is_read_up_to_256_replicated_jobs():
    def why(count):
        jobs = ({"name": f"j{n}"} for n in range(count))
        (plan := Plan()).add_owner(
            owner := jobset(*jobs, startupPolicy={"startupPolicyOrder": "InOrder"})
        )
        own = {f"{workloads.JOBSET}/replicatedjob-name": "j0"}
        return decide(plan, owned(owner, DECLARATIONS[1] | own))

    assert not why(256)
    assert "256" in why(257)


def test_any_number_of_jobs_without_pods_adds_no_roles():
    least = {
        "metadata": {"annotations": {workloads.KAI_MIN_MEMBER: "2"}},
        "spec": {"parallelism": 3},
    }
    empty = {"name": "b", "replicas": 10**6, "template": {"spec": {"parallelism": 0}}}
    gang = owners.parse(jobset({"name": "a", "template": least}, empty)).inferred_gang({})
    assert gang.minimum == (2, (("a-0", 2),))
