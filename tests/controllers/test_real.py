"""The real Kueue, LeaderWorkerSet, JobSet, MPI operator and KubeRay. See docs/controllers.md."""

import json
import subprocess

import pytest
import yaml

from tests.controllers import cases, imitations, programs, recipe
from tests.controllers import stage as stages
from tests.support.chart import REPO
from tests.support.cluster import eventually, reason_of
from vgpu_api.k8s import quantity
from vgpu_cli.demo import cluster as demo

pytestmark = [programs.needed, pytest.mark.timeout(900)]

WORKLOADS = "/apis/kueue.x-k8s.io/v1beta2/namespaces/default/workloads"
HAMI = {"nvidia.com/gpu": "2", "nvidia.com/gpumem": "3000"}
OURS = {"vgpu.io/gpu": "2", "vgpu.io/memory": "3000Mi"}


@pytest.fixture(scope="module")
async def shared_stage(tmp_path_factory):
    plane = demo.control_plane(tmp_path_factory.mktemp("plane"))
    try:
        await demo.start_control_plane(plane)
        async with stages.set_up(plane, tmp_path_factory.mktemp("stage")) as stage:
            stage.controllers = programs.Controllers(stage.cluster)
            await stage.controllers.start()
            yield stage
    finally:
        plane.processes.kill_all()


def has_all_of(real, imitation):
    """Whether the real object has each field of the imitation, with the same value."""
    if isinstance(imitation, dict):
        return all(key in real and has_all_of(real[key], imitation[key]) for key in imitation)
    return real == imitation or str(imitation).startswith(imitations.ANY)


def traits(pod):
    metadata = pod["metadata"]
    keys = metadata.get("annotations", {}) | metadata["labels"]
    return keys | {"owner": metadata["ownerReferences"][0]["kind"]}


async def compare_with_imitation(stage, case, pods):
    made, real = imitations.of(case), list(map(traits, pods))
    imitated = [traits(pod) for wave in made.waves for pod in wave]
    assert len(real) == len(imitated)
    for each in imitated:
        assert any(has_all_of(pod, each) for pod in real), (each, real)
    if made.group:
        kind, spec = made.group
        path = f"/apis/{kind.api_group}/{programs.POD_GROUPS[kind.api_group]}/podgroups"
        groups = [each["spec"] for each in await stage.cluster.kube.list(path, dict)]
        assert any(has_all_of(each, spec) for each in groups), groups


@pytest.mark.parametrize("case", cases.OTHERS.values(), ids=cases.OTHERS)
async def test_a_workload_keeps_to_its_limit_and_comes_back_from_a_reclaim(stage, case):
    if name := programs.BY_KIND.get(case.manifest["kind"]):
        await stage.controllers.set_up_for(name, case.gang_scheduler)
    if case.manifest["metadata"]["labels"] == cases.UNDER_KUEUE:
        await stage.controllers.set_up_for("kueue")
        await stage.apply(*recipe.queues())
    await compare_with_imitation(stage, case, await stage.go_through(case))


async def test_our_mpi_example_runs(stage):
    await stage.controllers.set_up_for("mpi-operator")
    await stage.apply(yaml.safe_load((REPO / "manifests/examples/mpi.yaml").read_text()))
    await stage.until(lambda pods: [pod["status"]["phase"] for pod in pods] == ["Running"] * 3)


@pytest.fixture
async def kueue(stage):
    await stage.controllers.set_up_for("kueue")


def queues_for(flavor_spec, **quotas):
    flavor, cluster_queue, local_queue = recipe.queues()
    [group] = cluster_queue["spec"]["resourceGroups"]
    group["coveredResources"] = list(quotas)
    group["flavors"][0]["resources"] = [{"name": k, "nominalQuota": n} for k, n in quotas.items()]
    return flavor | {"spec": flavor_spec}, cluster_queue, local_queue


async def until_kueue_says(stage, words):
    async def says():
        workloads = await stage.cluster.kube.list(WORKLOADS, dict)
        return any(words in str(each.get("status", {}).get("conditions")) for each in workloads)

    await eventually(says)


@pytest.mark.parametrize("limits", [HAMI, OURS], ids=["hami", "ours"])
async def test_the_recipe_charges_a_job_a_deployment_and_a_statefulset_alike(stage, kueue, limits):
    count, memory = limits
    queues = recipe.queues() if limits is HAMI else queues_for({}, **{count: 12, memory: "160Gi"})
    await stage.apply(*queues, recipe.of_kind("VGPUQueue"), *recipe.policies())

    async def usage():
        [flavor] = (await stage.cluster.get(stages.path_of(queues[1])))["status"]["flavorsUsage"]
        return {each["name"]: quantity.parse(each["total"]) for each in flavor["resources"]}

    labels = cases.UNDER_KUEUE
    replicated = (
        cases.replicated(k, 2, limits, labels=labels) for k in ("Deployment", "StatefulSet")
    )
    for number, manifest in enumerate([cases.job(2, limits, labels=labels), *replicated], 1):
        await stage.apply(manifest)
        await stage.until_running(2 * number)
        expected = {count: 4 * number, memory: 4 * number * quantity.parse(limits[memory])}

        async def is_charged(expected=expected):
            return expected.items() <= (await usage()).items()

        await eventually(is_charged)
    await stage.apply(cases.named(cases.job(1, limits, labels=labels), "one-too-many"))
    await until_kueue_says(stage, f"insufficient unused quota for {count}")


@pytest.fixture
async def topology_mode(stage, kueue):
    levels = [{"nodeLabel": "rack"}, {"nodeLabel": "kubernetes.io/hostname"}]
    topology = cases.workload("kueue.x-k8s.io/v1beta2", "Topology", {"levels": levels})
    flavor = {"nodeLabels": stages.NODE_LABELS, "topologyName": "w"}
    await stage.apply(topology, *queues_for(flavor, **{"nvidia.com/gpu": 8, "vgpu.io/gpu": 8}))


async def test_kueues_topology_mode_finds_no_node_for_nvidias_resource(stage, topology_mode):
    await stage.apply(cases.job(labels=cases.UNDER_KUEUE))
    await until_kueue_says(stage, 'resource "nvidia.com/gpu"')
    assert not await stage.pods()


async def test_a_pod_that_kueue_pinned_to_a_full_node_says_so(stage, topology_mode):
    await stage.apply(cases.job(6, {"vgpu.io/gpu": "1"}, labels=cases.UNDER_KUEUE))
    await stage.until(lambda pods: sum(bool(reason_of(pod)) for pod in pods) == 2)
    await stage.until_short(4, "Kueue's topology mode")


async def test_a_flavor_in_topology_mode_gets_a_warning(stage, kueue):
    await stage.apply(*recipe.policies())
    flavor, *_ = queues_for({"nodeLabels": stages.NODE_LABELS, "topologyName": "w"})
    plane = stage.cluster.plane
    command = [plane.program("kubectl"), f"--kubeconfig={plane.kubeconfig}", "--cache-dir="]
    command += ["create", "--dry-run=server", "-f", "-"]

    def warning():
        return subprocess.run(
            command, input=json.dumps(flavor), capture_output=True, text=True
        ).stderr

    assert "remove topologyName" in await eventually(warning)
