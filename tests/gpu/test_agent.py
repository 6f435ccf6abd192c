"""The agent through the real pynvml, with real processes in real containers."""

from tests.support.builders import MIB


async def test_the_gpus_are_published_healthy(machine):
    status = await machine.status_when(lambda status: status["gpus"])
    assert not status.get("simulated")
    assert all(gpu["healthy"] and gpu["memoryMiB"] > 1000 for gpu in status["gpus"])
    assert "NVML works" in machine.agent.log


async def test_memory_is_attributed_to_the_container_that_holds_it(machine):
    one, other = await machine.launch("one", 4096), await machine.launch("other", 4096)
    process = await one.spawn()
    await other.spawn()
    context_mib = await one.measured_mib()
    assert await process.allocate(1024)
    assert context_mib > 0
    assert [await each.measured_mib() for each in (one, other)] == [context_mib + 1024, context_mib]
    assert await machine.agent.metric("vgpu_gpu_memory_used_bytes") >= 1024 * MIB

    await process.end()
    assert await one.measured_mib() == 0
