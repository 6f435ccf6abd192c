import pytest

from tests.dialects.builders import hami
from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.webhook import PLAIN, dry_run, mutates, namespace_labels

LIMIT_RANGES = "/api/v1/namespaces/default/limitranges"


@pytest.fixture
async def start_adopting(cluster, start_webhook):
    """Starts the operator with its webhooks, and waits until the default namespace is adopted."""

    async def is_adopted():
        return mutates(await dry_run(cluster, hami(gpu=1)))

    async def start(*flags):
        operator = await start_webhook(*flags)
        await eventually(is_adopted)
        return operator

    async with namespace_labels(cluster) as label:
        await label(adopt="true")
        yield start


@pytest.fixture
async def limit(cluster):
    """Gives a function that sets the default namespace's one LimitRange."""

    async def names_in_force():
        stored = await dry_run(cluster, pod("probe", spec=PLAIN))
        return stored["spec"]["containers"][0]["resources"].get("limits", {})

    async def limit(*limits):
        await cluster.delete(LIMIT_RANGES)

        async def is_free():
            return not await names_in_force()

        await eventually(is_free)
        if limits:
            body = {"metadata": {"name": "gpus"}, "spec": {"limits": limits}}
            await cluster.create(LIMIT_RANGES, body)
            await eventually(names_in_force)

    yield limit
    await limit()
