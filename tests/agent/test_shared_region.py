"""The file that holds a container's limits. tests/gpu runs it against the real library."""

import shutil
import struct

import pytest

from tests import stub_driver
from tests.agent.test_handover import deliver, mounts_of
from tests.support.builders import MIB, pod
from vgpu_agent.enforcement import shared_region, side_effects
from vgpu_api.slices import Slice
from vgpu_protos import deviceplugin_pb2 as pb

REGION, FOLDER = "/tmp/cudevshr.cache", "/usr/local/vgpu/cache"


@pytest.fixture
def layouts(monkeypatch):
    monkeypatch.setattr(shared_region, "can_seed_for", lambda library: library.endswith(b"ours"))
    monkeypatch.setattr(side_effects, "remove_from", lambda library: library)


async def start(node, version):
    deliver(node, version)
    await node.start_as_if_real("T4")
    admitted = await node.run(pod("p", memory=4096), main=[(0, 4096)])
    return admitted, mounts_of(admitted.responses["main"])


async def restart(node, admitted):
    request = pb.PreStartContainerRequest(devices_ids=admitted.slots["main"])
    await node.devices.plugin.PreStartContainer(request)


def test_the_seed_has_each_gpus_limit_where_the_library_reads_it():
    seed = shared_region.seed([Slice("a", 4096, 30), Slice("b", 1000, 30)])
    assert len(seed) == 2_008_952
    assert struct.unpack_from("3I", seed) == (19_920_718, 1, 2)
    assert struct.unpack_from("3Q", seed, 1600) == (4096 * MIB, 1000 * MIB, 0)
    assert struct.unpack_from("16Q", seed, 1728) == (30,) * 16


def test_gpus_past_the_librarys_sixteen_do_not_spill_into_the_next_field():
    seed = shared_region.seed([Slice(str(number), 1000) for number in range(20)])
    assert struct.unpack_from("17Q", seed, 1600) == (1000 * MIB,) * 16 + (100,)


@pytest.mark.usefixtures("layouts")
async def test_the_file_is_mounted_alone_and_is_new_only_for_a_container_that_starts(node):
    admitted, mounts = await start(node, b"ours")
    named = admitted.responses["main"].envs["CUDA_DEVICE_MEMORY_SHARED_CACHE"]
    assert mounts[named] == mounts[REGION]
    assert not node.inside.reconciler.status.conditions
    region, seed = mounts[REGION], shared_region.seed([Slice("a", 4096)])
    assert not set(region.parents) & set(mounts.values())
    assert (region.read_bytes(), region.stat().st_mode & 0o777) == (seed, 0o666)

    region.write_bytes(b"in use")
    await node.start_as_if_real("T4")
    await node.until_slots(lambda slots: all(slots.values()))
    await node.run(pod("neighbour", memory=1000), main=[(0, 1000)])
    assert region.read_bytes() == b"in use"
    await restart(node, admitted)
    assert region.read_bytes() == seed

    region.unlink()
    region.mkdir()  # What a runtime makes of a mount whose source is missing.
    await restart(node, admitted)
    assert region.read_bytes() == seed


@pytest.mark.usefixtures("layouts")
async def test_an_unknown_library_fills_its_own_file_anew_at_each_start(node, tmp_path):
    admitted, mounts = await start(node, b"other")
    assert REGION not in mounts
    assert "unknown version" in await node.problem("NotEnforcing")
    (precious := tmp_path / "precious").write_text("the host's")
    (mounts[FOLDER] / "usage").symlink_to(precious)
    await restart(node, admitted)
    assert (list(mounts[FOLDER].iterdir()), precious.read_text()) == ([], "the host's")


@pytest.mark.usefixtures("layouts")
async def test_a_container_that_was_given_the_folder_still_restarts_with_it(node):
    """The kubelet replays the answer of the agent that admitted it, which may not have seeded."""
    admitted, _ = await start(node, b"ours")
    shutil.rmtree(node.state_dir / "containers")
    await restart(node, admitted)
    folder = node.state_dir / "containers" / admitted.pod.metadata.uid / "main"
    assert folder.stat().st_mode & 0o777 == 0o777
    (folder / "usage").write_text("of dead processes")
    await restart(node, admitted)
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("library", [b"", b"\x7fELF", b"\x7fELF\x02\x01\x01" + b"\xff" * 200])
def test_a_damaged_library_is_not_seeded_for(library):
    assert not shared_region.can_seed_for(library)


@pytest.mark.root  # It needs a compiler.
@pytest.mark.parametrize(
    ("change", "flags", "seeded"),
    [
        pytest.param(("", ""), ["-g"], True, id="our layout"),
        pytest.param(("", ""), ["-gdwarf-4"], True, id="from an older compiler"),
        pytest.param(("", ""), [], False, id="no debug information"),
        pytest.param((" limit[128]", " limit[256]"), ["-g"], False, id="more GPUs"),
        pytest.param((" sem_postinit[32]", " sem_postinit[48]"), ["-g"], False, id="a longer end"),
        pytest.param((" priority", " weight"), ["-g"], False, id="another field"),
    ],
)
def test_a_library_is_seeded_for_only_where_it_shows_our_layout(tmp_path, change, flags, seeded):
    stub_driver.build_empty_libvgpu(tmp_path / "library", flags=flags, change=change)
    assert shared_region.can_seed_for((tmp_path / "library").read_bytes()) == seeded
