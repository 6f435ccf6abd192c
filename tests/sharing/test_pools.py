"""Guarantees and limits for each kind of GPU."""

import pytest

from tests.cli import test_check_standing as check
from tests.monitoring.test_state_metrics import scrape
from tests.sharing.builders import gang_of, member
from tests.sharing.test_owners import kais, owner
from tests.support import builders
from vgpu_api.errors import InvalidError
from vgpu_api.k8s.objects import Metadata
from vgpu_api.k8s.policies import ForeignObject
from vgpu_cli.views import queues
from vgpu_operator.core.model.reasons import Code, Eviction
from vgpu_operator.parsing import conventions, groups
from vgpu_operator.status import queue_status

MIB = 1000
NODE_POOL = "kai.scheduler/node-pool"


def add_pools(plan, **counts):
    """One node in each pool, of the same name. The node `plain` is in none."""
    for name, count in counts.items():
        plan.add_node(name, *[MIB] * count, status={"pool": "" if name == "plain" else name})
    plan.add_queue("other")


def guaranteed(**amounts):
    return {pool: {"guaranteed": amount} for pool, amount in amounts.items()}


def whole(name, queue="other", pool="", **fields):
    manifest = member(name, queue=queue, gpu=1, **fields)
    manifest["metadata"]["annotations"] |= {"vgpu.io/pool": pool} if pool else {}
    return manifest


def nodes_of(plan, *manifests):
    """Submits them one by one. None is for a pod that waits."""
    placed = {}
    for manifest in manifests:
        plan.submit(manifest)
        placed |= plan.settle()
    names = (manifest["metadata"]["name"] for manifest in manifests)
    return [placed[name].node if name in placed else None for name in names]


def move(plan, node, count, pool):
    plan.set_vgpunode(builders.vgpunode(node, builders.gpus(node, *[MIB] * count), pool=pool))


@pytest.mark.parametrize("owed", ["h100", "t4"])
def test_reclaim_takes_back_the_kind_that_is_owed_and_no_other(plan, owed):
    add_pools(plan, h100=1, t4=1)
    plan.add_queue("team", pools=guaranteed(h100=0, t4=0) | guaranteed(**{owed: 1}))
    nodes_of(plan, whole("h100", pool="h100"), whole("t4", pool="t4"))
    assert nodes_of(plan, whole("a", "team"), whole("b", "team")) == [owed, None]
    assert plan.evicted == [owed]
    assert f"within its guarantee in pool {owed}" in plan.holds[0].victims[0].why
    assert plan.diagnoses["b"].eviction is Eviction.OVER_GUARANTEE


def test_borrowing_one_kind_uses_up_no_guarantee_of_another(plan):
    add_pools(plan, h100=1, t4=2)
    plan.add_queue("team", pools=guaranteed(h100=1, t4=0))
    nodes_of(plan, whole("x", "team", "t4"), whole("y", "team", "t4"), whole("borrower"))
    assert nodes_of(plan, whole("owed", "team", "h100")) == ["h100"]


def test_an_unused_guarantee_of_one_kind_covers_no_pod_on_another(plan):
    add_pools(plan, h100=1, t4=4)
    plan.add_queue("other", pools=guaranteed(t4=4))
    plan.add_queue("team", pools=guaranteed(h100=1))
    nodes_of(plan, whole("borrower", pool="h100"), whole("owed", "team", "h100"))
    assert plan.evicted == ["borrower"]


@pytest.mark.parametrize(("own", "parents"), [("a", "b"), ("b", "c"), ("c", "a")])
def test_a_pod_uses_its_own_guarantee_then_its_parents_and_then_borrows(plan, own, parents):
    add_pools(plan, a=2, b=2, c=2)
    plan.add_queue("lab", pools=guaranteed(**{own: 1, parents: 1}))
    plan.add_queue("team", parent="lab", pools=guaranteed(**{own: 1}))
    found = nodes_of(plan, *(whole(f"p{n}", "team") for n in range(6)))
    assert (found[:2], sorted(found)) == ([own, parents], list("aabbcc"))


def test_a_pod_borrows_free_room_rather_than_evict_for_its_guarantee(plan):
    add_pools(plan, h100=1, t4=1)
    plan.add_queue("team", pools=guaranteed(h100=1, t4=0))
    assert nodes_of(plan, whole("x", pool="h100"), whole("own", "team")) == ["h100", "t4"]
    assert plan.evicted == []


def test_a_pools_limit_closes_only_that_pool_and_the_queues_limit_closes_all(plan):
    add_pools(plan, h100=3, t4=3)
    plan.add_queue("team", limit=3, pools={"h100": {"limit": 1}})
    pods = [whole(name, "team", "h100") for name in "ab"] + [whole(n, "team") for n in "cde"]
    assert nodes_of(plan, *pods[:2]) == ["h100", None]
    assert "uses 1 of its 1 GPUs in pool h100" in plan.diagnoses["b"].message
    assert nodes_of(plan, *pods[2:]) == ["t4", "t4", None]
    assert "uses 3 of its 3 GPUs, and" in plan.diagnoses["e"].message
    plan.remove("e")
    plan.remove("a")
    assert plan.run()["b"].node == "h100"


def test_a_gang_spans_pools_only_where_none_holds_it(plan):
    add_pools(plan, h100=1, t4=2, l4=1)
    plan.add_queue("team", pools=guaranteed(h100=0, t4=0, l4=0))
    assert nodes_of(plan, *gang_of("g", 2, queue="team", gpu=1)) == ["t4", "t4"]
    assert sorted(nodes_of(plan, *gang_of("h", 2, queue="team", gpu=1))) == ["h100", "l4"]


def test_a_pool_that_no_queue_names_counts_as_no_pool(plan):
    add_pools(plan, h100=2)
    plan.add_queue("team", guaranteed=2)
    nodes_of(plan, whole("x"), whole("y"))
    assert nodes_of(plan, whole("a", "team", "H100")) == ["h100"]
    plan.add_queue("third", pools={"h100": {}})
    plan.now += 301
    assert nodes_of(plan, whole("b", "team")) == [None]


def test_a_pod_waits_for_its_pool_and_runs_once_a_node_joins_it(plan):
    add_pools(plan, plain=1)
    assert nodes_of(plan, whole("p", pool="h100")) == [None]
    assert plan.diagnoses["p"].code is Code.NEVER_FITS
    assert "1 node outside pool h100" in plan.diagnoses["p"].message
    move(plan, "plain", 1, "h100")
    assert list(plan.run()) == ["p"]


def test_a_node_that_changes_pool_takes_its_use_along_and_shelters_it_for_five_minutes(plan):
    add_pools(plan, h100=1)
    plan.add_queue("other", pools=guaranteed(h100=1))
    plan.add_queue("team", pools=guaranteed(t4=1))
    nodes_of(plan, whole("running"), whole("owed", "team"))
    move(plan, "h100", 1, "t4")
    assert [plan.view.used_by("other", pool) for pool in ("h100", "t4")] == [0, 1000]
    assert not plan.settle()
    assert "cannot be reclaimed there for 5 minutes" in plan.diagnoses["owed"].message
    plan.now += 301
    assert (list(plan.settle()), plan.evicted) == (["owed"], ["running"])


def test_a_node_that_leaves_a_pool_frees_that_pools_limit(plan):
    add_pools(plan, h100=1)
    plan.add_queue("team", pools={"h100": {"limit": 1}})
    nodes_of(plan, whole("a", "team"))
    plan.add_node("second", MIB, status={"pool": "h100"})
    assert nodes_of(plan, whole("b", "team")) == [None]
    move(plan, "h100", 1, "")
    assert plan.run()["b"].node == "second"


def test_a_child_cannot_be_guaranteed_a_kind_that_its_parent_lacks(plan):
    plan.add_queue("lab", guaranteed=8, pools=guaranteed(t4=8))
    plan.add_queue("team", parent="lab", pools=guaranteed(h100=1))
    assert "1 GPUs in pool h100, and its parent lab has only 0" in plan.view.queues.problems["team"]


def test_the_status_the_tree_and_the_metrics_have_each_pool(plan):
    add_pools(plan, h100=2, t4=1, plain=1)
    plan.add_queue("team", guaranteed=1, pools={"h100": {"guaranteed": 2, "limit": 3}, "t4": {}})
    nodes_of(plan, whole("a", "team", "h100"), whole("b", "team", "t4"))
    status = queue_status.summaries(plan.view)
    assert status["team"]["poolUse"] == "h100=1/2,t4=1/0"
    assert "pools" not in status["other"]
    assert [line.split() for line in queues.draw(queues.report(plan.view))][-4:] == [
        ["team", "2", "3", "none", "1", "0"],
        ["in", "no", "pool", "0", "1", "none"],
        ["in", "pool", "h100", "1", "2", "3"],
        ["in", "pool", "t4", "1", "0", "none"],
    ]
    found = scrape(plan)
    used = {pool: n for (_, pool), n in found["vgpu_queue_pool_used_gpus"].items()}
    assert used == {"_none": 0, "h100": 1, "t4": 1}
    assert list(found["vgpu_queue_pool_limit_gpus"].values()) == [3]
    assert found["vgpu_queue_guaranteed_gpus"]["team",] == 3


# KAI's node pools.


@pytest.mark.parametrize("key", [NODE_POOL, "runai/node-pool"])
def test_kais_label_means_the_pool_of_that_name(plan, key):
    add_pools(plan, h100=1, t4=1)
    pods = [builders.pod(name, gpu=1, labels={key: "T4"}) for name in "ab"]
    assert nodes_of(plan, *pods) == ["t4", None]
    both = builders.pod("c", gpu=1, labels={key: "t4"}, annotations={"vgpu.io/pool": "h100"})
    with pytest.raises(InvalidError, match="keep one"):
        plan.submit(both)


def test_the_owners_node_pool_wins(plan):
    add_pools(plan, h100=1, t4=1)
    plan.add_owner(job := owner("Job", "j", labels={NODE_POOL: "t4"}))
    pods = kais("a", job, {NODE_POOL: "h100"}, gpu=1), kais("b", job, gpu=1)
    assert nodes_of(plan, *pods) == ["t4", None]


def test_a_pod_groups_node_pool_is_not_dropped_in_silence(plan):
    add_pools(plan, h100=1, t4=1)
    kind, source = conventions.KAI.group, ForeignObject(metadata=Metadata(labels={NODE_POOL: "t4"}))
    plan.planner.set_groups({kind.key("default", "g"): groups.parse(kind, source, {})})
    pod = builders.pod("p", gpu=1, annotations={"pod-group-name": "g"})
    assert nodes_of(plan, pod) == [None]
    assert "node pool t4; give its pods the same label" in plan.diagnoses["p"].message
    pod["metadata"]["labels"] = {NODE_POOL: "t4"}
    assert nodes_of(plan, pod) == ["t4"]


def test_vgpu_check_shows_the_node_pool_of_a_workload():
    spec = {"template": check.template(**check.KAI)}
    job = check.thing("batch/v1", "Job", "j", {NODE_POOL: "h100"}, spec=spec)
    code, output = check.run(job)
    assert (code, "pool=h100" in output) == (0, True), output
