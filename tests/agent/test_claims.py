"""Claims, allocated by hand, through the stand-in kubelet's DRA calls."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from tests.agent.test_handover import deliver
from tests.agent.test_usage import metric, running
from tests.support import dra, gpu_claims
from tests.support.builders import MIB, container, pod
from tests.support.cluster import eventually
from tests.support.gpu_claims import using
from tests.support.gpu_node import GpuNode
from vgpu_agent.dra import claims as prepared
from vgpu_agent.enforcement.libraries import Libraries
from vgpu_agent.enforcement.shared_region import Layout
from vgpu_agent.host import Host
from vgpu_agent.slices.injection import CdiUse, why_no_cdi
from vgpu_api import names, resizes
from vgpu_api.client import paths
from vgpu_api.errors import InvalidError
from vgpu_cli.doctor import claims as doctor
from vgpu_cli.doctor import nodes
from vgpu_cli.local import kubelet
from vgpu_cli.top import reading, report

pytestmark = dra.needs_dra

T4_MIB = 14_912


class ClaimingNode(GpuNode):
    async def start_as_if_real(self, *gpus, **machine):
        await super().start_as_if_real(*gpus, **machine)
        return await self.status_when(lambda status: status["claims"])

    async def allocate(self, name, source="FromClass", **requests):
        """A slice is as for `place`."""
        held = {r: [(self.uuids[at], *rest) for at, *rest in own] for r, own in requests.items()}
        await gpu_claims.allocate(self.cluster, name, "n", source=source, **held)

    async def refusal(self, manifest, **containers):
        uid = (await self.place(manifest, **containers)).metadata.uid
        admitted = await eventually(lambda: self.devices.pods.get(uid))
        await eventually(lambda: "gets no slice" in admitted.unprepared)
        return admitted.unprepared

    async def resize(self, name, revision, mib, **shrinking):
        """As the operator records it."""
        uid = (await self.cluster.pod(name))["metadata"]["uid"]
        held = {"main": [{"gpu": self.uuids[0], "memoryMiB": mib}]}
        record = resizes.Record(uid=uid, revision=revision, shrinking=shrinking)
        annotations = {
            names.SLICES: json.dumps({"v": 1, "uid": uid, "containers": held}),
            names.RESIZE_RECORD: msgspec.json.encode(record).decode(),
        }
        patch = {"metadata": {"annotations": annotations}}
        await self.cluster.kube.patch(paths.pod("default", name), patch)

    async def resize_report(self, revision, words=""):
        def says(each):
            is_so = words in each.get("obstacle", "") if words else each.get("done")
            return each["revision"] == revision and is_so

        await self.status_when(lambda status: any(map(says, status["resizes"])))

    @property
    def specs(self):
        return sorted(self.host.path("/run/cdi").glob("gpu.vgpu.io*"))


@pytest.fixture
async def node(cluster):
    node = ClaimingNode(cluster, claims=True)
    yield node
    await node.stop()


def mounts_of(admitted, name="main"):
    return {
        each["containerPath"]: Path(each["hostPath"]) for each in admitted.edits[name]["mounts"]
    }


def cap_in(region):
    return Layout.from_buffer_copy(region.read_bytes()).limit[0] // MIB


async def test_a_claim_gets_what_a_limit_gets_and_both_count_in_the_last_line(cluster, node):
    node.write_on_host("/dev/nvidia0")
    deliver(node, b"1")
    await node.start_as_if_real("T4")
    await node.allocate("c", gpu=[(0, 6000, 30)])
    claiming = await node.run(using(pod("claiming"), "c"), main=[(0, 6000, 30)])
    limited = await node.run(pod("limited", memory=6000, cores=30), main=[(0, 6000, 30)])

    assert claiming.environments == limited.environments
    assert mounts_of(claiming).keys() == {
        "/usr/local/vgpu",
        *(each.container_path for each in limited.responses["main"].mounts),
    }
    assert [each["path"] for each in claiming.edits["main"]["deviceNodes"]] == ["/dev/nvidia0"]
    assert (mounts_of(claiming)["/run/vgpu"] / "memory_mib").read_text() == "6000\n"

    taken = f"where 12000 of {T4_MIB} MiB and 60% are taken"
    await node.place(pod("late", memory=3000), main=[(0, 3000)])
    assert taken in (await node.outcome("late"))["status"]["message"]
    await node.allocate("d", gpu=[(0, 3000)])
    assert taken in await node.refusal(using(pod("waiting"), "d"), main=[(0, 3000)])

    await cluster.delete_pod("claiming")
    assert (await node.outcome("waiting"))["status"]["phase"] == "Running"
    await eventually(lambda: len(node.specs) == 1 and not mounts_of(claiming)["/run/vgpu"].exists())


async def test_pods_share_a_claim_which_is_counted_charged_and_watched_once(cluster, node):
    await node.set_profile(evictAfterSeconds=1)
    await node.start_as_if_real("T4")
    await node.allocate("c", gpu=[(0, T4_MIB // 2)])
    for pid, name in enumerate(["small", "large"], 1):
        admitted = await node.run(using(pod(name), "c"), main=[(0, T4_MIB // 2)])
        node.add_process(pid, admitted)
    await node.run(pod("rest", memory=T4_MIB // 2), main=[(0, T4_MIB // 2)])

    async def booked():
        seen = await reading.read(cluster.plane.target, None, everywhere=True)
        rows = report.of(seen, "pod", 600).rows
        return {row.name: (row.memory.booked, row.memory.used) for row in rows} == {
            "small": (T4_MIB // 4, 3000),
            "large": (T4_MIB // 4, 7000),
            "rest": (T4_MIB // 2, 0),
        }

    node.simulate(running((1, 3000), (2, 7000), model="T4"))
    await eventually(booked)
    (violation,) = (await node.status_when(lambda status: status["violations"]))["violations"]
    assert violation["uid"] == admitted.pod.metadata.uid
    assert "and the others of its claim use 10000 MiB" in violation["message"]

    chargeback = node.inside.reconciler.chargeback
    chargeback.accrue(0)
    before = chargeback.by_queue["q", "Tesla T4"], dict(chargeback.by_container)
    chargeback.accrue(100)
    assert chargeback.by_queue["q", "Tesla T4"] - before[0] == pytest.approx(50)
    added = sorted(total - before[1][key] for key, total in chargeback.by_container.items())
    assert added == pytest.approx([25, 25, 50])

    await cluster.delete_pod("small")
    await node.status_when(lambda status: not status["violations"])
    assert metric(node, "vgpu_container_memory_limit_bytes", pod="large") == [T4_MIB // 2 * MIB]
    assert node.specs
    await cluster.delete_pod("large")
    await eventually(lambda: not node.specs and not node.inside.checkpoint.by_claim)


async def test_a_claims_spec_is_there_only_while_its_allocation_holds(node, monkeypatch):
    await node.start_as_if_real("T4", "T4")
    await node.allocate("c", gpu=[(0, 1000)])
    await node.run(using(pod("p"), "c"), main=[(0, 1000)])
    (spec,) = node.specs
    content = spec.read_text()
    claim_uid = (await node.cluster.get(f"{gpu_claims.PATH}/c"))["metadata"]["uid"]

    shutil.rmtree(node.host.path("/run"))
    await node.start_as_if_real("T4", "T4")
    await eventually(lambda: node.specs)
    assert spec.read_text() == content

    # The kubelet has yet to stop a pod that was deleted by force, so it calls for no new one.
    await node._cancel("kubelet")
    for name, successor, gpu in ("p", "same", 0), ("same", "elsewhere", 1):
        await node.cluster.delete_pod(name)
        await eventually(lambda: not node.specs)
        await node.allocate("c", gpu=[(gpu, 1000)])
        await node.place(using(pod(successor), "c"))
        if successor == "same":
            await eventually(lambda: node.specs)
    assert "recreate this pod" in await node.cluster.event("elsewhere", "StaleClaim")
    assert not node.specs
    assert not node.inside.checkpoint.by_claim

    await node.inside._claims.prepare("default", "c", claim_uid)
    assert node.specs
    monkeypatch.setattr(prepared, "_ABANDONED_AFTER_S", 0)
    await node.cluster.delete_pod("elsewhere")
    await eventually(lambda: not node.specs and not node.inside.checkpoint.by_claim)


async def test_after_a_reboot_a_claim_waits_until_its_gpu_can_be_handed_over(node):
    node.write_on_host("/dev/nvidia0")
    await node.start_as_if_real("T4")
    await node.allocate("c", gpu=[(0, 1000)])
    await node.run(using(pod("p"), "c"), main=[(0, 1000)])
    content = node.specs[0].read_text()
    claim_uid = (await node.cluster.get(f"{gpu_claims.PATH}/c"))["metadata"]["uid"]

    async def waits_for(condition, words):
        await node.problem(condition)
        with pytest.raises(InvalidError, match=words):
            await node.inside._claims.prepare("default", "c", claim_uid)
        assert not node.specs

    await node._cancel("agent")
    shutil.rmtree(node.host.path("/run"))
    node.host.path("/run/nvidia/validations").mkdir(parents=True)
    node.simulate("T4", init="DRIVER_NOT_LOADED")
    node.launch_as_if_real()
    await waits_for("NVMLUnavailable", "Load the NVIDIA kernel module")
    node.simulate("T4")
    await waits_for("RuntimeNotReady", "has not passed the toolkit")
    node.write_on_host("/run/nvidia/validations/toolkit-ready")
    assert (await eventually(lambda: node.specs))[0].read_text() == content


@pytest.mark.parametrize("change", ["made anew", "shrunk"])
async def test_a_force_deleted_pods_grant_is_not_left_to_the_next_pod(cluster, node, change):
    await node.start_as_if_real("T4")
    await node.allocate("c", gpu=[(0, 4000)])
    node.add_process(7, await node.run(using(pod("p"), "c"), main=[(0, 4000)]))
    if change == "shrunk":
        node.simulate(running((7, 3000), model="T4"))
        await eventually(lambda: node.inside.enforcer.measured.uses)
        await node.resize("p", 1, 4000, main=2000)
        await node.resize_report(1, "uses 3000 MiB")
    await node._cancel("kubelet")
    await cluster.delete_pod("p")
    await eventually(lambda: not node.specs)
    if change == "made anew":
        await cluster.delete(f"{gpu_claims.PATH}/c")
    await node.allocate("c", gpu=[(0, 4000)])
    await node.place(using(pod("next"), "c"))
    await eventually(lambda: not node.inside.checkpoint.by_claim)
    assert not node.specs


async def test_a_container_gets_its_request_or_all_of_a_claim_of_whole_gpus(node):
    await node.start_as_if_real("T4", "T4", "T4")
    devices = [{"name": uuid} for uuid in node.uuids]
    node.write_on_host(
        "/etc/cdi/a.json", json.dumps({"kind": "nvidia.com/gpu", "devices": devices})
    )
    await node.allocate("c", a=[(0, T4_MIB, 100)], b=[(1, T4_MIB, 100)])
    admitted = await node.run(using(pod("p", container("one"), container("all")), "c", one="b"))

    for name, gpus in ("one", node.uuids[1:2]), ("all", node.uuids[:2]):
        assert admitted.environments[name]["VGPU_GPUS"] == ",".join(gpus)
        assert admitted.environments[name]["NVIDIA_VISIBLE_DEVICES"] == "void"
        nvidias = {each for each in admitted.edits[name]["cdiDevices"] if "nvidia" in each}
        assert nvidias == {f"nvidia.com/gpu={gpu}" for gpu in gpus}

    await node.allocate("parts", a=[(2, 1000)], b=[(2, 1000)])
    assert "use one request, with a count" in await node.refusal(using(pod("parts"), "parts"))
    await node.allocate("forged", source="FromClaim", gpu=[(2, 1000)])
    assert "only the operator allocates" in await node.refusal(using(pod("forged"), "forged"))


async def test_a_claim_waits_for_a_faulty_gpu_and_its_pod_is_told_of_one_that_is_gone(node):
    await node.start_as_if_real("T4", "T4")
    await node.allocate("gone", gpu=[(0, 1000)])
    await node.run(using(pod("gone"), "gone"))
    node.simulate("L4", {"model": "T4", "xids": [48]})
    assert f"{node.uuids[0]} is no longer on this node" in await node.cluster.event(
        "gone", "GPUGone"
    )
    await node.status_when(lambda status: any(gpu["fault"] for gpu in status["gpus"][1:]))
    await node.allocate("faulty", gpu=[(1, 1000)])
    assert "is out of service" in await node.refusal(using(pod("faulty"), "faulty"))


async def test_the_driver_limits_each_container_of_a_claim_before_its_status_shows_it(node):
    node.write_on_host("/sys/fs/cgroup/cgroup.controllers")
    await node.set_profile(driverLimits=True)
    await node.start_as_if_real("T4", driver="615.10")
    await node.allocate("c", gpu=[(0, 4096)])
    uid = (await node.run(using(pod("p"), "c"), main=[(0, 4096)])).pod.metadata.uid
    first = f"/sys/fs/cgroup/kubepods/pod{uid}/{kubelet.container_id(uid, 'main')}"
    node.host.path(first).mkdir(parents=True)
    await eventually(lambda: node.nvml.memory_limits == {(node.uuids[0], first): 4096 * MIB})

    await node.resize("p", 1, 8192)
    await node.resize_report(1)
    assert node.nvml.memory_limits[node.uuids[0], first] == 8192 * MIB

    crashed = {"containerStatuses": [{"name": "main", "state": {"waiting": {}}}]}
    await node.cluster.kube.patch(f"{paths.pod('default', 'p')}/status", {"status": crashed})
    node.host.path(second := f"/sys/fs/cgroup/kubepods/pod{uid}/{'a' * 64}").mkdir()
    await eventually(lambda: node.nvml.memory_limits.get((node.uuids[0], second)) == 8192 * MIB)


async def test_a_resize_reaches_the_running_container_and_the_next_but_no_shared_claim(
    node, monkeypatch
):
    monkeypatch.setattr(Libraries, "can_seed_for", lambda *_: True)
    deliver(node, b"1")
    await node.start_as_if_real("T4")
    await node.allocate("c", gpu=[(0, 4000)])
    admitted = await node.run(using(pod("p"), "c"), main=[(0, 4000)])
    mounts = mounts_of(admitted)
    template = mounts["/usr/local/vgpu"] / "cache/usage"
    node.add_process(7, admitted)
    root = node.host.proc / "7/root"
    shutil.copytree(mounts["/usr/local/vgpu"], root / "usr/local/vgpu")
    (root / "tmp").mkdir()
    (victim := node.folder / "victim").write_bytes(b"ours")
    (root / "tmp/cudevshr.cache").symlink_to(victim)

    await node.resize("p", 1, 8000)
    await node.resize_report(1, "no plain file")
    assert victim.read_bytes() == b"ours"
    (root / "tmp/cudevshr.cache").unlink()
    shutil.copy(template, root / "tmp/cudevshr.cache")
    await node.resize_report(1)
    regions = root / "usr/local/vgpu/cache/usage", root / "tmp/cudevshr.cache", template
    assert list(map(cap_in, regions)) == [8000] * 3

    node.simulate(running((7, 3000), model="T4"))
    await eventually(lambda: node.inside.enforcer.measured.uses)
    await node.resize("p", 2, 8000, main=2000)
    await node.resize_report(2, "container main uses 3000 MiB")
    node.simulate(running((7, 1500), model="T4"))
    await node.resize_report(2)
    assert list(map(cap_in, regions)) == [2000] * 3
    assert (mounts["/run/vgpu"] / "memory_mib").read_text() == "2000\n"

    await node.allocate("shared", gpu=[(0, 1000)])
    for name in "a", "b":
        await node.run(using(pod(name), "shared"), main=[(0, 1000)])
    await node.resize("a", 5, 2000)
    await node.resize_report(5, "shares its claim")
    await node.resize("p", 3, T4_MIB)
    await node.resize_report(3, "would overcommit")


async def test_a_node_without_cdi_takes_no_claims_and_doctor_says_why(cluster, node):
    async def findings():
        found = doctor.check(cluster.kube, nodes.survey(cluster.kube))
        return [(each.level, each.message, each.fix) async for each in found]

    status = await node.start("T4", "T4", "T4")
    assert [gpu["pcieRoot"] for gpu in status["gpus"]] == ["pci0000:00"] * 2 + ["pci0000:01"]
    await node.status_when(lambda status: status["claims"])
    assert await findings() == [("ok", "Claims can be served on 1 node.", "")]

    old = {"nodeInfo": {"containerRuntimeVersion": "containerd://1.6.20"}}
    await cluster.kube.patch(f"{paths.NODES}/n/status", {"status": old})
    assert not (await node.status_when(lambda status: not status["claims"])).get("conditions")
    message = "Only limits can be served, and no claims: containerd://1.6.20 has no CDI."
    fix = "To use claims, upgrade to containerd 1.7 or later, or to CRI-O."
    assert await findings() == [("ok", message, fix)]
    await node.allocate("c", gpu=[(0, 1000)])
    assert await findings() == [("warning", message, fix)]
    assert "this node takes no claims" in await node.refusal(using(pod("p"), "c"))


@pytest.mark.parametrize(
    ("runtime", "setting", "use", "words"),
    [
        ("containerd://1.7.24", "", "auto", "enable_cdi = true"),
        ("containerd://1.7.24", "enable_cdi = true", "auto", None),
        ("containerd://1.7.24", "", "always", None),
        ("containerd://2.1.4", "", "auto", None),
        ("containerd://2.1.4", "enable_cdi = false", "auto", "enable_cdi = true"),
        ("containerd://2.1.4", "", "never", "agent.cdi=never"),
        ("cri-o://1.34.0", "enable_cdi = false", "auto", None),
        ("docker://27.0.1", "", "auto", "has no CDI"),
    ],
)
def test_cdi_counts_only_where_the_runtime_has_it_on(tmp_path, runtime, setting, use, words):
    (tmp_path / "etc/containerd").mkdir(parents=True)
    (tmp_path / "etc/containerd/config.toml").write_text(setting)
    why = why_no_cdi(CdiUse(use), runtime, Host(tmp_path))
    assert words in why if words else why == ""
