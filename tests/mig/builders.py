"""Nodes with MIG instances, as the real agent lists simulated ones."""

import collections
import functools
import json
import tempfile
from pathlib import Path

import msgspec

from tests.sharing.builders import member
from vgpu_agent.gpus.sensor import Sensor
from vgpu_agent.host import Host
from vgpu_agent.node import capacity
from vgpu_agent.node.allocatable import Allocatable
from vgpu_agent.node.profile import Profile
from vgpu_agent.simulator.library import SimulatedNvml
from vgpu_agent.simulator.machine import Machine

MIXED = "3g.40gb 2g.20gb 1g.10gb"
SEVEN = " ".join(["1g.10gb"] * 7)
MIB = {"1g.10gb": 9856, "1g.20gb": 19968, "2g.20gb": 19968, "3g.40gb": 40192, "4g.40gb": 40192}
MIB |= {"7g.80gb": 80384, "": 81400}


def a100(layout="", **more):
    """The simulator's entry for an A100 with these instances, or with none outside MIG mode."""
    return {"model": "A100-80GB", "mig": layout.split() or False, **more}


@functools.cache
def survey_of(node, *layouts):
    with tempfile.TemporaryDirectory() as name:
        (file := Path(name, "gpus.yaml")).write_text(json.dumps({"gpus": [*map(a100, layouts)]}))
        machine = Machine(str(file), node=node, state_file=Path(name, "state"))
        return Sensor(lambda: SimulatedNvml(machine, Host()), None).survey()


def capacity_of(survey, **profile):
    allocated = capacity.Allocated(
        requests={}, containers=collections.Counter(), slots=set(), awaited=set()
    )
    inputs = capacity.Inputs(
        survey=survey,
        cards=survey.cards,
        faults={},
        outage="",
        foreign_mib={},
        profile=msgspec.convert(profile, Profile),
        in_conflict=False,
        is_closed=False,
        cdi=(),
        has_gpu_operator=False,
        allocated=allocated,
        spare={},
    )
    return capacity.compute(inputs, Allocatable())


def cards(node, *layouts, **profile):
    gpus = capacity_of(survey_of(node, *layouts), **profile).gpus.values()
    return json.loads(msgspec.json.encode([gpu.status for gpu in gpus]))


def asking(name, *, mig=None, hard=False, **fields):
    pod = member(name, **fields)
    given = {"vgpu.io/mig": mig, "vgpu.io/isolation": hard and "hard"}
    pod["metadata"]["annotations"] |= {key: value for key, value in given.items() if value}
    return pod


def profile_of(card):
    return card["mig"]["profile"] if "mig" in card else ""
