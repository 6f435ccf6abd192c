"""On a real GPU: what HAMi-core's library costs, throttles and misses, and what the agent costs.

It needs what `make test-gpu` needs for all of its tests. Name parts to run only those.
"""

import asyncio
import statistics
import sys
import time

import psutil
import uvloop

from benchmarks import rig
from tests.gpu.machine import Driver, Machine
from vgpu_agent.gpus import nvml
from vgpu_agent.host import Host

SLICE_MIB, ROUNDS, SETTLE_S, WINDOW_S = 8192, 5, 3, 5
# The throttle counts blocks. Matrix products launch few, so it may take minutes to slow them.
THROTTLED_S = {
    "vector_sums": 20,
    "cuda_graph": 5,
    "transformer": 20,
    "convolutions": 20,
    "matrix_products": 130,
}
TIMED = ("matrix_products", "transformer", "convolutions", "small_kernels")


async def pytorch_in(machine, name, cores=None, *, library=True, **env):
    tenant = await machine.launch(name.replace("_", "-"), SLICE_MIB, cores, library=library)
    return tenant, await tenant.spawn("pytorch", **env)


def spread(ratios):
    return f"{statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})"


async def overhead(machine):
    """The two take turns, so that both meet the same GPU."""
    pair = await asyncio.gather(
        pytorch_in(machine, "with"), pytorch_in(machine, "without", library=False)
    )
    tenants, processes = zip(*pair, strict=True)
    for job in TIMED:
        await asyncio.gather(*(each.run(job, 0.5) for each in processes))
        rates = [[await each.run(job, 0.7) for each in processes] for _ in range(ROUNDS)]
        ratios = [with_library / without for with_library, without in rates]
        print(f"{job}: {spread(ratios)} of {rates[-1][1]:.1f} steps/s without the library")
    for tenant in tenants:
        times = []
        for _ in range(ROUNDS):
            began = time.monotonic()
            process = await tenant.spawn()
            times.append(time.monotonic() - began)
            await process.end()
        print(f"from exec to a CUDA context, {tenant.name} the library: {rig.in_ms(times)}")


async def throttle(machine):
    """Each job gets a new process, because the library's throttle has a memory."""

    async def shares(process, job, full, seconds):
        await process.run(job, SETTLE_S)
        found = [await process.run(job, WINDOW_S) / full for _ in range(seconds // WINDOW_S)]
        await process.end()
        return f"{statistics.mean(found):.2f} ({min(found):.2f} to {max(found):.2f})"

    _, free = await pytorch_in(machine, "free")
    small, large = [await machine.launch(f"p{cores}", SLICE_MIB, cores) for cores in (30, 70)]
    full = {}
    for job, seconds in THROTTLED_S.items():
        process, _ = await asyncio.gather(small.spawn("pytorch"), free.run(job, 0.5))
        full[job] = await free.run(job, 2)
        found = await shares(process, job, full[job], seconds)
        print(f"{job}, cores: 30, alone for {seconds} s: {found} of full speed")
    for job in "vector_sums", "matrix_products":
        pair = await asyncio.gather(small.spawn("pytorch"), large.spawn("pytorch"))
        found = await asyncio.gather(*(shares(each, job, full[job], 15) for each in pair))
        print(f"{job}, cores: 30 beside 70: {' and '.join(found)}")


async def undercount(machine):
    async def measure(name, *call, **env):
        tenant, process = await pytorch_in(machine, name, **env)
        await getattr(process, call[0])(*call[1:])
        counted_mib, _ = await process.memory()
        more_mib = await tenant.measured_mib() - counted_mib
        print(f"{name}: the library counts {counted_mib} MiB, and NVML {more_mib:+} MiB")

    jobs = (*TIMED, "linear_algebra", "all_reduce", "many_cuda_graphs")
    await asyncio.gather(
        *(measure(job, "run", job, 0) for job in jobs),
        measure("eager_loading", "run", "convolutions", 0, CUDA_MODULE_LOADING="EAGER"),
        measure("large_stacks", "enlarge_stacks"),
    )


async def agent(machine):
    await machine.agent.stop()
    await machine.start("--poll-seconds=5")
    for number in range(8):
        await (await machine.launch(f"p{number}", 1024)).spawn()
    process = psutil.Process(machine.agent.process.pid)
    before = sum(process.cpu_times()[:2])
    await asyncio.sleep(20)
    print(f"idle: {(sum(process.cpu_times()[:2]) - before) / 20:.2%} of a core")
    print(f"resident: {process.memory_info().rss / 2**20:.1f} MiB")


async def main(names):
    nvml.real(Host().driver().library).nvmlInit()
    for part in undercount, overhead, agent, throttle:
        if part.__name__ in names or not names:
            async with rig.cluster_with(nodes=0) as cluster:
                machine = Machine(cluster, Driver.loaded())
                try:
                    status = await machine.start()
                    model, version = status["gpus"][0]["model"], status["driverVersion"]
                    print(f"# {part.__name__}: {model}, driver {version}")
                    await part(machine)
                finally:
                    await machine.stop()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1:]))
