"""What the operator costs the API server."""

import asyncio

from tests.support.builders import pod
from tests.support.cluster import eventually


async def test_a_bind_overtakes_a_flood_of_reports(cluster, proxy):
    await cluster.add_node("n", 1000)
    await cluster.submit(*(pod(f"big-{number}", memory=2000 + number) for number in range(300)))
    began = asyncio.get_running_loop().time()
    operator = await cluster.start_operator("--kube-qps=5", kubeconfig=proxy.kubeconfig)
    await operator.reports("vgpu_waiting_pods", 300)
    await cluster.submit(pod("fits", gpu=1))
    await cluster.bound("fits")

    writes = [path for path in proxy.writes if "/leases" not in path]
    assert len(writes) <= min(300, 5 + 5 * (asyncio.get_running_loop().time() - began))
    assert await operator.metric("vgpu_throttled_seconds_total", write="report") > 0


async def test_a_quiet_cluster_causes_no_writes_even_after_a_restart(cluster, proxy):
    await cluster.add_node("n", 1000)
    await cluster.submit(*(pod(f"p{number}", memory=600 + number % 3) for number in range(20)))
    await cluster.submit(pod("bad", cores=130))
    operator = await cluster.start_operator(kubeconfig=proxy.kubeconfig)
    await cluster.vgpunode_when("n", lambda status: status.get("usage", {}).get("pods") == 1)
    await cluster.settled()
    await eventually(lambda: sum(path.endswith("/events") for path in proxy.writes) == 21)

    proxy.writes.clear()
    await asyncio.sleep(1.5)
    await operator.stop()
    await operator.start()
    await operator.reports("vgpu_waiting_pods", 20)
    await asyncio.sleep(2.5)
    assert proxy.writes
    assert [path for path in proxy.writes if "/leases" not in path] == []
