"""No key of another project is dropped in silence."""

import re

import pytest

from tests.dialects.builders import admitted, hami, kai, koordinator, volcano
from tests.dialects.test_adoption import until_adopted
from tests.support.builders import pod
from tests.support.chart import REPO
from tests.support.cluster import slices_of
from tests.support.planning import as_pod
from tests.support.webhook import dry_run, namespace_labels
from vgpu_api.errors import InvalidError
from vgpu_cli import manifests
from vgpu_operator.parsing import declarations
from vgpu_operator.parsing.dialects import translation, verdicts
from vgpu_operator.parsing.dialects.key_table import ROWS, Fate
from vgpu_operator.parsing.dialects.options import DEFAULT

GANG, SCHEDULING = "gang.scheduling.koordinator.sh/", "scheduling.koordinator.sh/"


def warnings_for(manifest):
    return manifests.admit(manifest, DEFAULT, ["vgpu"])


def marked(manifest, where, keys):
    manifest["metadata"][where] = manifest["metadata"][where] | keys
    return manifest


def every_kind_of_pod(key, value):
    for where in "labels", "annotations":
        taken_over = volcano(), koordinator(gpu=50), kai(gpu_fraction="0.5"), hami(gpu=1)
        for manifest in *taken_over, pod("ours", gpu=1):
            yield marked(manifest, where, {key: value})


@pytest.mark.parametrize(
    ("key", "value", "cure"),
    [
        ("kai.scheduler/node-pools", "h100", "vgpu.io/pool"),
        ("kai.scheduler/segment-topology-preferred-placement", "rack", "gang-topology"),
        ("kai.scheduler/preemption-delay", "5m", "preemptionPolicy: Never"),
        ("kai.scheduler/preemptibility", "semi-preemptible", "non-preemptible"),
        ("kai.scheduler/task-priority", "3", "gang's size"),
        ("volcano.sh/task-priority", "3", "gang's size"),
        ("kueue.x-k8s.io/podset-slice-required-topology", "rack", "gang-topology"),
        ("kueue.x-k8s.io/podset-slice-required-topology-constraints", "[]", "gang-topology"),
        ("volcano.sh/network-topology-highest-tier", "1", "gang-topology"),
        ("volcano.sh/cooldown-time", "600s", "preemptable"),
        ("volcano.sh/jdb-min-available", "2", "PodDisruptionBudget"),
        ("volcano.sh/numa-topology-policy", "single-numa-node", "topologyManagerPolicy"),
        ("scheduling.volcano.sh/queue-allocation-gate", "true", "remove it"),
        ("koordinator.sh/priority", "100", "priorityClassName"),
        ("koordinator.sh/qosClass", "LSR", "cpuManagerPolicy"),
        (GANG + "groups", '["a/ps", "a/workers"]', "one gang's name"),
        (GANG + "match-policy", "only-waiting", "remove it"),
        (SCHEDULING + "network-topology-selector", "a", "nodeSelector"),
        (SCHEDULING + "reservation-affinity", '{"name": "r"}', "VGPUReservation"),
        (SCHEDULING + "numa-topology-spec", '{"numaTopologyPolicy":"SingleNUMANode"}', "kubelet"),
        (SCHEDULING + "resource-spec", '{"requiredCPUBindPolicy":"FullPCPUs"}', "kubelet"),
    ],
)
def test_what_cannot_be_given_is_refused_with_its_name_and_a_cure(key, value, cure):
    words = f"{re.escape(key)} asks for .*{cure}"
    for manifest in every_kind_of_pod(key, value):
        with pytest.raises(InvalidError, match=words):
            admitted(manifest)
    assert re.search(words, verdicts.first_refusal({key: value}, {}))
    assert re.search(words, verdicts.first_refusal({"team": "x"}, {key: value}))


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("volcano.sh/sla-waiting-time", "1h", "has no effect"),
        ("volcano.sh/numa-topology-policy", "best-effort", "has no effect"),
        ("volcano.sh/task-topology-affinity", "ps,worker", "has no effect"),
        ("koordinator.sh/qosClass", "BE", "has no effect"),
        ("koordinator.sh/gpu-isolation-provider", "other", "'other' is unknown"),
        (SCHEDULING + "numa-topology-spec", '{"singleNUMANodeExclusive":"Preferred"}', "no effect"),
        (GANG + "mode", "NonStrict", "has no effect"),
        ("kai.scheduler/qeue", "a", "did you mean kai.scheduler/queue?"),
        ("kai.scheduler/something-new", "a", "is unknown"),
        ("new.volcano.sh/thing", "a", "is unknown"),
        ("hami.io/use-gputype", "A10", "did you mean nvidia.com/use-gputype?"),
        ("gpu-fractions", "0.5", "did you mean gpu-fraction?"),
    ],
)
def test_a_wish_or_an_unknown_key_is_admitted_with_one_warning(key, value, words):
    for manifest in every_kind_of_pod(key, value):
        [warning] = warnings_for(manifest)
        assert key in warning
        assert words in warning
    assert not verdicts.first_refusal({key: value}, {key: value})


@pytest.mark.parametrize(
    "manifest",
    [
        pytest.param(hami({"volcano.sh/vgpu-use-gpuuuid": "GPU-1"}, gpu=1), id="another dialect's"),
        pytest.param(marked(hami(gpu=1), "labels", {"nvidia.com/use-gputype": "T4"}), id="a label"),
        pytest.param(marked(kai(), "labels", {"gpu-fraction": "0.5"}), id="a request as a label"),
        pytest.param(kai({"gpu": 1}, mps="true"), id="without a fraction"),
    ],
)
def test_a_key_that_no_dialect_has_read_gets_a_warning(manifest):
    [warning] = warnings_for(manifest)
    assert "has no effect here" in warning


def test_hamis_priority_and_unknown_policies_get_a_warning():
    manifest = hami({"hami.io/gpu-scheduler-policy": "sprad"}, gpumem=4096, priority=0)
    manifest["spec"]["containers"][0]["env"] = [{"name": "CUDA_TASK_PRIORITY", "value": "0"}]
    told = "\n".join(warnings_for(manifest))
    assert all(each in told for each in ("nvidia.com/priority", "CUDA_TASK_PRIORITY", "'sprad'"))


@pytest.mark.parametrize(
    "keys",
    [
        pytest.param(
            {
                f"volcano.sh/{name}": "0"
                for name in ("job-name", "job-namespace", "job-version", "job-retry-count")
            }
            | {"volcano.sh/task-index": "0", "volcano.sh/template-uid": "j-w"}
            | {"volcano.sh/task-spec": "w", "volcano.sh/queue-name": "q"}
            | {"volcano.sh/numa-topology-policy": "none", "volcano.sh/partition-id": "0"}
            | {"scheduling.k8s.io/group-name": "j", "volcano.sh/preemptable": "true"},
            id="Volcano's job controller",
        ),
        pytest.param(
            {
                "ray.io/group": "w",
                "training.kubeflow.org/job-role": "worker",
                "spark-role": "driver",
            }
            | {"kueue.x-k8s.io/podset": "main", "gpu-memory-utilization": "0.9"}
            | {
                "nvidia.com/last-applied-hash": "1",
                "nvidia.com/gpu-driver-upgrade-drain.skip": "1",
            },
            id="other controllers",
        ),
        pytest.param(
            {GANG + "name": "g", GANG + "min-available": "2", GANG + "total-number": "3"}
            | {GANG + "mode": "Strict", GANG + "waiting-time": "30s"}
            | {GANG + "match-policy": "once-satisfied", SCHEDULING + "device-allocated": "{}"},
            id="a gang of Koordinator",
        ),
        pytest.param(
            {"kai.scheduler/preemption-delay": "0s", "kai.scheduler/node-pool": ""}
            | {"nvidia.com/container.main.gpus.devices": "GPU-1", "hami.io/bind-phase": "success"},
            id="state, and keys that ask for nothing",
        ),
    ],
)
def test_an_ordinary_pod_gets_no_warning(keys):
    for manifest in volcano(), volcano(number=1), hami(gpu=1):
        assert warnings_for(marked(manifest, "annotations", keys)) == []


def test_a_pod_that_stays_with_its_old_stack_is_not_judged():
    pool = {"kai.scheduler/node-pools": "h100"}
    opted_out = marked(kai(gpu_fraction="0.5"), "labels", pool | {"vgpu.io/adopt": "false"})
    for manifest in opted_out, marked(hami(), "labels", pool), marked(hami(gpu=0), "labels", pool):
        assert warnings_for(manifest) == []
        assert manifest["spec"]["schedulerName"] != "vgpu"


def test_thousands_of_unknown_keys_get_few_warnings_and_hide_no_refusal():
    keys = {f"volcano.sh/x{number}": "y" for number in range(2000)}
    assert len(verdicts.warnings({}, keys)) == 16
    assert verdicts.first_refusal({}, keys | {"volcano.sh/cooldown-time": "1m"})


@pytest.mark.parametrize(
    ("resource", "words"),
    [
        ("kubernetes.io/gpu-core", "begin the name with koordinator.sh/"),
        ("koordinator.sh/batch-cpu", "begin the name with kubernetes.io/"),
        ("koordinator.sh/fpga", "FPGA"),
        ("volcano.sh/gpu-number", "write volcano.sh/vgpu-number"),
    ],
)
def test_a_resource_that_no_node_of_ours_has_is_refused(resource, words):
    manifest = koordinator()
    manifest["spec"]["containers"][0]["resources"]["limits"] = {resource: "100"}
    with pytest.raises(InvalidError, match=f"{resource} asks for .*{words}"):
        admitted(manifest)


def test_koordinators_spare_cpu_counts_against_the_nodes(plan):
    for name, spare in ("small", "1000"), ("large", "4000"):
        plan.add_node(name, 16_000, allocatable={"kubernetes.io/batch-cpu": spare})
    manifest = koordinator(gpu=50)
    manifest["spec"]["containers"][0]["resources"]["limits"]["kubernetes.io/batch-cpu"] = "2000"
    admitted(manifest)
    assert plan.feasible(manifest) == {"large"}


def test_koordinators_labels_for_a_gang_and_for_protection_are_read():
    labels = {
        "pod-group.scheduling.sigs.k8s.io/name": "g",
        "pod-group.scheduling.sigs.k8s.io/min-available": "3",
        SCHEDULING + "disable-preemptible": "true",
    }
    member = declarations.membership_of(as_pod(pod("p", labels=labels)))
    assert (member.gang, member.gang_min, member.protected) == ("default/g", 3, True)


def keys_with(*fates):
    return {key for row in ROWS if row.fate in fates for key in row.keys}


def test_the_table_has_what_the_code_reads():
    resources = {name for each in translation.DIALECTS for name in each.resources if "/" in name}
    assert resources <= keys_with(Fate.TRANSLATED, Fate.WARNED)
    declared = {
        key for each in declarations.CONVENTIONS for key in each.gang + each.size + each.queue
    }
    assert verdicts.warnings(dict.fromkeys(declared, "1"), {}) == []


def test_a_dialect_reads_every_annotation_that_the_table_calls_translated():
    rows = [row for row in ROWS if row.fate is Fate.TRANSLATED and row.kind != "resource"]
    for key in (key.replace("*", "main") for row in rows for key in row.keys):
        told = []
        for manifest in hami(gpu=1), volcano(number=1), kai(gpu_fraction="0.5"):
            try:
                told.append("".join(warnings_for(marked(manifest, "annotations", {key: "?"}))))
            except InvalidError:
                told.append("")
        assert not all("no effect here" in each for each in told), key


def expanded(text):
    if not (braces := re.search(r"\{(.*?)\}", text)):
        return {text}
    parts = (text.replace(braces[0], part, 1) for part in braces[1].split(","))
    return {key for part in parts for key in expanded(part)}


@pytest.mark.parametrize(
    ("heading", "fates"),
    [
        ("Honoured", (Fate.TRANSLATED, Fate.HONOURED)),
        ("Refused", (Fate.REFUSED,)),
        ("Without effect, with a warning", (Fate.WARNED,)),
        ("Written by programs, and ignored", (Fate.STATE,)),
    ],
)
def test_the_docs_list_the_tables_keys(heading, fates):
    section = (REPO / "docs/migration.md").read_text().split(f"### {heading}\n")[1].split("\n#")[0]
    quoted = {text.partition(":")[0] for text in re.findall(r"`(.*?)`", section)}
    listed = {
        key for text in quoted - {"nodeSelector", "VGPUReservation"} for key in expanded(text)
    }
    assert listed == keys_with(*fates)


async def test_the_api_server_sends_us_the_pods_with_these_keys(cluster, start_webhook):
    await cluster.add_node("n", 20_000)
    await start_webhook()
    pool = {"kai.scheduler/node-pools": "h100"}
    assert "node pool" in await dry_run(cluster, pod("ours", gpu=1, labels=pool))
    request = "nvidia.com/container.main.gpu-memory.request"
    async with namespace_labels(cluster) as label:
        await label(adopt="true")
        await until_adopted(cluster, manifest := hami({request: "4Gi"}))
        await cluster.submit(manifest)
        assert [each["memoryMiB"] for each in slices_of(await cluster.bound("p"))["main"]] == [4096]
        assert "node pool" in await dry_run(cluster, marked(kai(), "labels", pool))
        assert "unknown kind" in await dry_run(cluster, hami({request + "s": "4Gi"}))
