"""Racks, with the real operator, webhook, API server and Job controller."""

import re

import yaml

from tests.conftest import REPO
from tests.sharing.builders import member
from tests.support import jobs
from tests.support.builders import pod
from tests.support.webhook import dry_run

RACK = "example.com/rack"
PAGE = (REPO / "docs/racks.md").read_text()
EXAMPLE = re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1]


def racks_of(pods):
    return [each["spec"]["nodeName"][0] for each in pods]


async def test_the_documented_job_and_one_of_kais_each_wait_for_one_rack(cluster, start_webhook):
    async def add_nodes(*names):
        for name in names:
            await cluster.add_node(name, 1000, 1000, labels={RACK: name[0]})

    await add_nodes("a0", "a1", "b0", "b1", "b2", "b3")
    await start_webhook()
    await cluster.submit(member("small", memory=1, spec={"nodeSelector": {RACK: "b"}}))
    await cluster.bound("small")
    slices = {"kueue.x-k8s.io/podset-slice-required-topology": RACK}
    refusal = await dry_run(cluster, pod("sliced", annotations=slices, gpu=1))
    assert "podset-slice-required-topology" in refusal

    made = jobs.Jobs(cluster)
    async with jobs.controller(cluster.plane):
        try:
            await cluster.create(jobs.JOBS, yaml.safe_load(EXAMPLE))
            first, *_ = await made.active("train", 4, bound=False)
            said = re.search(r"default/train-\S+ (.*) \.\.\.", PAGE)[1]
            await cluster.waiting(first["metadata"]["name"], said)
            assert said in (await cluster.vgpu("explain", "gang/train"))[1]
            await cluster.delete_pod("small")
            assert racks_of(await made.active("train", 4)) == ["b"] * 4

            # Only its Job says that it is a gang, and in which rack.
            await add_nodes("c0")
            keys = {"batch-min-member": "3", "topology-required-placement": RACK}
            keys = {f"kai.scheduler/{key}": value for key, value in keys.items()}
            template = pod("", gpu=2, labels={"kai.scheduler/queue": "default"})
            template["spec"]["restartPolicy"] = "Never"
            spec = {"parallelism": 3, "template": template}
            job = {"metadata": {"name": "kai", "annotations": keys}, "spec": spec}
            await cluster.create(jobs.JOBS, job)
            await made.active("kai", 3, bound=False)
            assert f"The closest is {RACK}=a" in (await cluster.vgpu("explain", "gang/kai"))[1]
            await add_nodes("a2")
            assert racks_of(await made.active("kai", 3)) == ["a"] * 3
        finally:
            await made.clear()
