"""Runs two operators and ten agents under churn and faults, and audits what they do.

The seed fixes the jobs and the faults, but not how they interleave.
"""

import argparse
import asyncio
import functools
import logging
import os
import shutil
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.soak.rig import LAG_S
from tests.soak.run import Soak
from vgpu_api.process import tasks


async def passes(soak):
    """A signal, too, stops every process that the run has started."""
    stop = tasks.set_on_signal(asyncio.Event())
    await tasks.race(soak.run(), stop.wait())
    return not (stop.is_set() or soak.violations)


parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
for flag, default in {"seed": 1, "pods": 20_000, "faults": 300, "nodes": 10}.items():
    parser.add_argument(f"--{flag}", type=int, default=default, help="default: %(default)s")
parser.add_argument(
    "--settle-s", type=int, default=180, help="how long order may take to return after the faults"
)
parser.add_argument(
    "--lag-s", type=float, default=LAG_S, help="how long an operator may take to act on a change"
)
parser.add_argument(
    "--stop-after", type=int, default=1, help="how many violations end the run before its time"
)
options = parser.parse_args()
if options.nodes < 3 or options.pods < 1:
    parser.error("it takes at least three nodes and one pod")

logging.basicConfig(level=logging.ERROR)  # The stand-in kubelets warn of every fault.
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
folder = Path(tempfile.mkdtemp(prefix="vgpu-soak-"))
print(f"The logs are in {folder}, and stay there if the run fails.")
soak = Soak(folder, say=functools.partial(print, flush=True), **vars(options))
if not uvloop.run(passes(soak)):
    sys.exit(1)
shutil.rmtree(folder)
