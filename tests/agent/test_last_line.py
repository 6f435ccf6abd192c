"""Limits and shared claims come and go at random, and the test keeps a count of its own."""

import contextlib
import random

import pytest

from tests.support.builders import container, pod
from tests.support.gpu_claims import using
from tests.support.planning import as_pod
from vgpu_agent.slices import checks
from vgpu_agent.slices.checkpoint import Checkpoint, Grant, own_loads
from vgpu_api import slices
from vgpu_api.errors import InvalidError
from vgpu_api.slices import Slice

SIZES_MIB = {"GPU-a": 1000, "GPU-b": 1000}


def made(name, claim):
    """A pod of a claim has two containers that share it."""
    body = using(pod(name, container(), container("side")), claim) if claim else pod(name, gpu=1)
    body["metadata"]["uid"] = name
    return as_pod(body)


@pytest.mark.parametrize("seed", range(3))
def test_the_last_line_refuses_exactly_what_would_overcommit(tmp_path, seed):
    chance, file = random.Random(seed), tmp_path / "grants.json"
    checkpoint, pods, holders, outcomes = Checkpoint(file), {}, {}, set()
    for name in map(str, range(200)):
        if chance.random() < 0.1:
            checkpoint = Checkpoint(file)
        if pods and chance.random() < 0.65:  # The kubelet may not have unprepared its claim yet.
            del pods[gone := chance.choice(list(pods))], holders[gone]
            checkpoint.keep_only(pods)
        claim = chance.choice([None, "x", "y", "z"])
        new, taken = made(name, claim), dict(holders.values())
        if claim not in taken:
            held = Slice(chance.choice(list(SIZES_MIB)), chance.randrange(100, 700))
            if claim:
                checkpoint.release(claim)
                key = f"default/{claim}"
                grant = Grant(uid=claim, holder=key, name="gpu", slices=(held,), is_claim=True)
                wanted = {grant.key: slices.loads([held])}
            else:
                grant = Grant(uid=name, holder=new.key, name="main", slices=(held,))
                wanted = {name: own_loads(new, {"main": (held,)})}
            is_admitted = False
            with contextlib.suppress(InvalidError):
                checks.check_room(wanted, checkpoint.holdings([*pods.values(), new]), SIZES_MIB)
                is_admitted = True
            total = sum(each.memory_mib for each in (*taken.values(), held) if each.gpu == held.gpu)
            assert is_admitted == (total <= SIZES_MIB[held.gpu])
            outcomes.add((bool(claim), is_admitted))
            if not is_admitted:
                continue
            checkpoint.add(grant)
            taken[claim or name] = held
        pods[name], holders[name] = new, (claim or name, taken[claim or name])
        assert checkpoint.slices_of(new)["main"] == (taken[claim or name],)
    assert len(outcomes) == 4


def test_the_grants_that_an_earlier_agent_wrote_are_read(tmp_path):
    (file := tmp_path / "grants.json").write_text(
        '{"v":1,"items":[{"uid":"u","pod":"default/p","container":"main","slots":["GPU-a::0"],'
        '"slices":[{"gpu":"GPU-a","memoryMiB":1000,"cores":0}],"whole":false,"library":""}]}'
    )
    [grant] = Checkpoint(file).with_slots(["GPU-a::0"])
    assert (grant.key, grant.holder) == (("u", "main"), "default/p")
    assert grant.slices == (Slice("GPU-a", 1000),)
