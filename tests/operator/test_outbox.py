"""What becomes of the reports that a leader has not yet written."""

import asyncio

from vgpu_api.client.events import Event, Subject
from vgpu_api.process import tasks
from vgpu_operator.writing.outbox import Outbox


async def test_a_deposed_leader_keeps_no_notices():
    outbox = Outbox(None, asyncio.Event().wait)
    for name in map(str, range(10)):
        outbox.post(Event(Subject("Pod", "default", name, name), "Scheduled", "", warning=False))
    assert not outbox.is_empty
    await tasks.race(outbox.run(), asyncio.sleep(0))
    assert outbox.is_empty
