"""Runs every check. One that cannot look says so, and does not stop the others."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable, Iterator

from vgpu_api.client.failures import KubeError
from vgpu_api.client.kube import Kube
from vgpu_cli.doctor import autoscalers, claims, control, findings, guarantees, nodes, scrapers
from vgpu_cli.doctor.findings import Diagnosis, Finding
from vgpu_cli.doctor.nodes import Fleet


async def run(kube: Kube, namespace: str) -> Diagnosis:
    """`namespace` is where a pod is tried, as a dry run."""
    await kube.request("GET", "/version")  # Without a server, one error says it all.
    fleet = asyncio.create_task(nodes.survey(kube))

    async def of_fleet(check: Callable[[Fleet], Iterator[Finding]]) -> AsyncIterator[Finding]:
        for finding in check(await fleet):
            yield finding

    checks = {
        "versions": control.versions(kube),
        "webhook": control.webhook(kube, namespace),
        "leader": control.leader(kube),
        "agents": of_fleet(nodes.agents),
        "enforcement": of_fleet(nodes.enforcement),
        "rivals": of_fleet(nodes.rivals),
        "runtime": of_fleet(nodes.runtime),
        "claims": claims.check(kube, fleet),
        "guarantees": guarantees.check(kube, fleet),
        "metrics": scrapers.check(kube),
        "autoscaler": autoscalers.check(kube, fleet),
    }
    results = await asyncio.gather(*itertools.starmap(_collect, checks.items()))
    return Diagnosis.of([finding for result in results for finding in result])


async def _collect(name: str, check: AsyncIterator[Finding]) -> list[Finding]:
    found = []
    try:
        async for finding in check:
            found.append(finding)
    except KubeError as error:
        found.append(findings.cannot_check(error))
    for finding in found:
        finding.check = name
    return found
