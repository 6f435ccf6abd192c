"""Random mixes of claims, limits, gangs, evictions and faults."""

import collections
import random

import pytest

from tests.claims.world import GPU_MIB
from tests.sharing.builders import gang_of, member
from tests.support import builders
from tests.support.cluster import slices_of
from tests.support.dra import devices, gpus, naming, nic, nics
from tests.support.seeds import seeds
from vgpu_api import names
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s.resource_claims import PCIE_ROOT

SEEDS = seeds(12)
NODES = "n0", "n1", "n2"


def spec_of(dice):
    amounts = dice.choice([{}, {"memory": "300Mi"}, {"memory": "600Mi", "cores": 40}])
    return dice.choice(
        [
            devices(nics(count=dice.randint(1, 2))),
            devices(gpus(), **amounts),
            devices(gpus(), nics(), match=PCIE_ROOT, **amounts),
        ]
    )


def arrive(world, dice, name):
    fields = {"priority": dice.choice([0, 0, 5]), "queue": dice.choice(["a", "b"])}
    kind = dice.choice(["limit", "own", "own", "shared"])
    fields |= {"memory": dice.choice([200, 500])} if kind == "limit" else {}
    is_gang = dice.random() < 0.3
    pods = (
        gang_of(f"{name}-", 3, size=dice.randint(2, 3), **fields)
        if is_gang
        else [member(name, **fields)]
    )
    spec, claim = spec_of(dice), f"shared-{fields['queue']}{dice.randrange(2)}"
    if kind == "shared" and claim not in world.claims:
        world.claim(claim, spec)
    for pod in pods:
        if kind != "limit":
            world.own(pod, spec) if kind == "own" else naming(pod, claim)
    world.submit(*pods)


def in_use(world):
    """By GPU, the MiB of the running pods' limits and claims, as the API server has them."""
    running = {name: pod for name, pod in world.manifests.items() if world.node_of(name)}
    used, taken = collections.Counter(), collections.Counter()
    for claim in world.claims:
        if users := running.keys() & world.consumers_of(claim):
            assert {pool for pool, _ in world.devices_of(claim)} == set(map(world.node_of, users))
            taken.update(each for each in world.devices_of(claim) if each[1].startswith("nic"))
            if record := world.record_of(claim):
                [[held]] = record.requests.values()
                sizes = (slices_of(running[user])["main"][0]["memoryMiB"] for user in users)
                used[held.gpu] += max(sizes)
    for name, pod in running.items():
        if entries := pod["spec"].get("resourceClaims"):
            assert name in world.consumers_of(entries[0].get("resourceClaimName", f"{name}-own"))
        else:
            used[slices_of(pod)["main"][0]["gpu"]] += slices_of(pod)["main"][0]["memoryMiB"]
    assert max(taken.values(), default=0) <= 1
    assert max(used.values(), default=0) <= GPU_MIB
    return used


def disturb(world, dice, name):
    chosen = dice.choice([*world.manifests, None])
    match dice.randrange(12):
        case 0 | 1 | 2 | 3:
            arrive(world, dice, name)
        case 4 if chosen:
            world.remove(chosen)
        case 5:
            for each in world.terminating:
                world.remove(each)
        case 6:
            world.collect()
        case 7:
            world.fail(dice.choice(["bind", "claim"]), KubeError(dice.choice([403, 503]), "no"))
        case 8:
            world.lags = not world.lags
        case 9 if chosen and world.node_of(chosen):
            world.resize(chosen, f"main={dice.choice([700, 900])}Mi")
        case 10:
            return world.successor()
    if dice.random() < 0.4:
        world.recover()
        world.catch_up()
    return world


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_given_twice_and_nothing_stays_taken(world, seed):
    dice = random.Random(seed)
    for node in NODES:
        world.node(node, 2, *(nic(f"nic{n}", f"r{n % 2}") for n in range(3)), roots=["r0", "r1"])
    world.add_queue("a", guaranteed="4")
    world.add_queue("b", guaranteed="2", limit="5")
    for step in range(60):
        world = disturb(world, dice, f"p{step}")
        world.wait(dice.randint(1, 2))
        in_use(world)
    world.recover()
    world.lags = False
    world.catch_up()
    for _ in range(4):
        world.wait(15)
        world.settle()

    used = in_use(world)
    for node in NODES:
        loads = world.view.node(node).settled.loads
        for uuid in (card["uuid"] for card in builders.gpus(node, 0, 0)):
            assert (loads[uuid].memory_mib if uuid in loads else 0) == used[uuid]
    for claim in world.claims:
        assert all(map(world.node_of, world.consumers_of(claim)))
        assert bool(world.devices_of(claim)) == bool(world.consumers_of(claim))
    # A new leader, which knows no reason to wait, finds no lone pod that this one overlooked.
    overlooked = world.successor().run()
    assert [
        n for n in overlooked if names.GANG not in world.manifests[n]["metadata"]["labels"]
    ] == []
    for name in list(world.manifests):
        world.remove(name)
    world.collect()
    world.wait(60)
    assert (world.view.allocations, world.view.used_by("a"), world.view.used_by("b")) == ({}, 0, 0)
