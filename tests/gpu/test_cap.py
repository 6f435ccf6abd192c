"""HAMi-core's library in containers that have exactly what the agent handed over."""

import ctypes
import sys

import pytest

from vgpu_agent.enforcement import shared_region

pytestmark = pytest.mark.usefixtures("libvgpu")


@pytest.mark.parametrize(
    "environment",
    [
        pytest.param({}, id="as handed over"),
        pytest.param({"cleared": True}, id="cleared"),
        pytest.param({"CUDA_DEVICE_MEMORY_LIMIT_0": "10g"}, id="with a larger limit"),
    ],
)
async def test_the_cap_holds_whatever_the_first_process_has_in_its_environment(
    machine, environment
):
    process = await (await machine.launch("p", 4096)).spawn(**environment)
    assert (await process.memory())[1] == 4096
    assert await process.allocate(3000)
    assert not await process.allocate(1100)
    await process.release()
    assert await process.allocate(3000)


async def test_processes_share_their_containers_cap_and_no_other(machine):
    tenant, neighbour = await machine.launch("p", 4096), await machine.launch("neighbour", 4096)
    first, second = await tenant.spawn(), await tenant.spawn(cleared=True)
    assert await first.allocate(2100)
    assert not await second.allocate(2100)
    assert await (await neighbour.spawn()).allocate(3000)
    await first.end()
    assert await second.allocate(2100)


async def test_a_restarted_container_has_its_whole_slice_again(machine):
    tenant = await machine.launch("p", 4096)
    assert await (await tenant.spawn()).allocate(3000)
    await tenant.restart()
    # Threads take the dead process's ID, so that the library would think it alive.
    threads = "import threading as t\nfor _ in range(50): t.Thread(target=t.Event().wait).start()"
    sleeper = await tenant.container.exec(
        sys.executable, "-c", f"{threads}\nprint()", env={"PYTHONUNBUFFERED": "1"}
    )
    await sleeper.stdout.readline()
    process = await tenant.spawn()
    assert await process.allocate(3000)
    assert not await process.allocate(1100)


async def test_the_library_leaves_the_umask_and_the_signals_alone(machine):
    process = await (await machine.launch("p", 4096)).spawn()
    assert await process.umask() == 0o027
    assert await process.signals_heard() == 2
    assert await process.allocate(1000)


async def test_programs_start_where_the_loader_finds_no_driver(machine, tmp_path):
    machine.driver = machine.driver._replace(folder=tmp_path)
    shell = await (await machine.launch("p", 4096)).container.exec("cat", "/proc/self/maps", env={})
    loaded, _ = await shell.communicate()
    assert b"libvgpu.so" in loaded
    assert b"libcuda" not in loaded


async def test_a_resize_holds_in_a_running_process_and_after_a_restart(cluster, machine):
    tenant = await machine.launch("p", 4096)
    await cluster.start_operator()
    process = await tenant.spawn()
    assert not await process.allocate(5000)

    await cluster.resize("p", "main=8Gi")
    await cluster.resize_answer("p", "Resized")
    assert await process.allocate(5000)
    assert not await process.allocate(3000)

    await cluster.resize("p", "main=2Gi")
    await cluster.resize_answer("p", "Blocked")
    used, cap = await process.memory()  # This call fails under a cap that is below the use.
    assert 5000 < used <= cap <= used + 1
    assert not await process.allocate(2)

    await process.release()
    await cluster.resize_answer("p", "Resized", "main=2Gi")
    assert [await process.allocate(mib) for mib in (2000, 1000)] == [False, True]

    await tenant.restart()
    process = await tenant.spawn()
    assert [await process.allocate(mib) for mib in (2000, 1000)] == [False, True]


async def test_a_process_that_has_ended_holds_up_no_shrink(cluster, machine):
    tenant = await machine.launch("p", 8192)
    await cluster.start_operator()
    process = await tenant.spawn()
    assert await process.allocate(5000)
    await process.end()

    await cluster.resize("p", "main=2Gi")
    await cluster.resize_answer("p", "Resized")
    process = await tenant.spawn()
    assert (await process.memory())[1] == 2048
    assert [await process.allocate(mib) for mib in (2000, 1000)] == [False, True]


async def test_the_seed_is_what_the_library_writes_itself(machine):
    seeded, unseeded = await machine.launch("a", 4096, 30), await machine.launch("b", 4096, 30)
    seed = shared_region.Layout.from_buffer_copy(seeded.shared_region.read_bytes())
    unseeded.shared_region.write_bytes(b"")
    await (await unseeded.spawn()).end()
    written = shared_region.Layout.from_buffer_copy(unseeded.shared_region.read_bytes())
    changed_by_use = {"device_num", "uuids", "procs", "proc_num", "last_kernel_time"}
    for name, kind in shared_region.Layout._fields_:
        if name not in changed_by_use:
            at = getattr(shared_region.Layout, name).offset
            field = slice(at, at + ctypes.sizeof(kind))
            assert bytes(seed)[field] == bytes(written)[field], name


async def test_only_a_process_that_escapes_the_library_is_reported_and_evicted(cluster, machine):
    await machine.set_profile(evictAfterSeconds=1)
    full, greedy = (
        await machine.launch("full", 2048),
        await machine.launch("greedy", 1024, library=False),
    )
    await cluster.start_operator()
    process = await full.spawn()
    for _ in range(50):
        assert await process.allocate(2.5)  # The driver rounds it up, and the library does not.
    await process.enlarge_stacks()
    await process.fill()
    assert await full.measured_mib() > 2048
    assert await (await greedy.spawn()).allocate(1500)
    assert "over its slice of 1024 MiB" in await cluster.event("greedy", "SliceExceeded")
    await cluster.event("greedy", "Evicted")
    assert await cluster.events("full", "SliceExceeded") == []
