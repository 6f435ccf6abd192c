"""The operator evicts the pods that an agent reports."""

from tests.support.builders import pod


def report(*pods, seconds=60):
    return [
        {"uid": each["metadata"]["uid"], "message": "uses too much", "seconds": seconds}
        for each in pods
    ]


def is_terminating(pod):
    return "deletionTimestamp" in pod["metadata"]


async def test_only_a_slice_pod_on_the_reporting_node_is_evicted(cluster):
    for name in "n", "other":
        await cluster.add_node(name, 1000)
    operator = await cluster.start_operator()
    culprit, elsewhere, foreign = await cluster.submit(
        pod("culprit", memory=1, spec={"nodeSelector": {"kubernetes.io/hostname": "n"}}),
        pod("elsewhere", memory=1, spec={"nodeSelector": {"kubernetes.io/hostname": "other"}}),
        pod("foreign", spec={"nodeName": "n"}),
    )
    await cluster.settled()
    await cluster.set_status("n", violations=report(elsewhere, foreign, culprit))
    assert "for 60 s, uses too much" in await cluster.event("culprit", "Evicted")
    assert [each["metadata"]["name"] for each in await cluster.pods() if is_terminating(each)] == [
        "culprit"
    ]
    assert await operator.metric("vgpu_evictions_total") == 1


async def test_a_stale_report_is_ignored_and_a_disruption_budget_holds(cluster):
    [gpu] = await cluster.add_node("n", 1000)
    [culprit] = await cluster.submit(pod("culprit", memory=1))
    await cluster.bind("culprit", "n", {"main": [{"gpu": gpu, "memoryMiB": 1}]})
    await cluster.set_phase("culprit", "Running")
    await cluster.set_status("n", violations=report(culprit))
    await cluster.start_operator()
    await cluster.vgpunode_when("n", lambda status: "usage" in status)
    assert not is_terminating(await cluster.pod("culprit"))

    budgets = "/apis/policy/v1/namespaces/default/poddisruptionbudgets"
    await cluster.create(
        budgets, {"metadata": {"name": "all"}, "spec": {"selector": {}, "minAvailable": 1}}
    )
    await cluster.set_status("n", violations=report(culprit, seconds=75))
    assert "disruption budget" in await cluster.event("culprit", "EvictionBlocked")
    await cluster.delete(f"{budgets}/all")
    await cluster.set_status("n", violations=report(culprit, seconds=90))
    await cluster.pod_when("culprit", is_terminating)


async def test_stranded_pods_go_one_by_one_so_a_withdrawn_report_spares_the_rest(cluster):
    [gpu] = await cluster.add_node("n", 1000)
    pods = await cluster.submit(*(pod(f"p{number}", memory=1) for number in range(60)))
    for number in range(60):
        await cluster.bind(f"p{number}", "n", {"main": [{"gpu": gpu, "memoryMiB": 1}]})
    await cluster.start_operator()
    await cluster.vgpunode_when("n", lambda status: "usage" in status)
    await cluster.set_status("n", strandedPods=report(*pods[:-1]))
    await cluster.pod_when("p1", is_terminating)
    await cluster.set_status("n", strandedPods=report(pods[-1]))
    await cluster.pod_when("p59", is_terminating)
    assert not is_terminating(await cluster.pod("p58"))
