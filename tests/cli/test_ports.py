"""Ports for local clusters that run side by side."""

import subprocess
import sys

# Left to chance, two such draws from 20,000 ports would have about 50 in common.
DRAW = """
import sys
from vgpu_cli.local.processes import free_port
print(*(free_port() for _ in range(1000)), flush=True)
sys.stdin.read()
"""


def test_no_port_is_given_twice_within_a_process_or_between_processes():
    command = [sys.executable, "-c", DRAW]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        ports = first.stdout.readline().split() + second.stdout.readline().split()
    assert len(set(ports)) == 2000
