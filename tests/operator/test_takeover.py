"""What a leader records of its writes, and how its successor voids them."""

import asyncio
import contextlib
import json
import random
from unittest import mock

import pytest

from tests.support.builders import pod
from tests.support.cluster import LEASE
from tests.support.planning import as_pod
from tests.support.virtual_time import VirtualLoop
from vgpu_api import names
from vgpu_api.client.failures import KubeError
from vgpu_api.k8s import timestamp
from vgpu_api.process import tasks
from vgpu_operator.writing import election, takeover
from vgpu_operator.writing.intents import Intent, Intents, Record, record_in
from vgpu_operator.writing.writer import Writer


class Leader:
    """Real intents on virtual time, with a Lease that answers 10 ms after it took a note."""

    def __init__(self, waiting):
        self.loop, self.waiting = VirtualLoop(), [None] * waiting
        self.notes, self.unanswered, self.writing = [], False, {}
        self.intents = Intents(self._publish, self.waiting, self.loop.time)
        self.tasks = [self.loop.create_task(job) for job in (self.intents.run(), self._begin())]
        self.wait(0.02)

    def write(self, name, *, created, lasts_s):
        async def job():
            async with self.intents.declared(Intent(pods=[name], created=created)):
                self.writing[name] = created
                await asyncio.sleep(lasts_s)
                del self.writing[name]

        self.tasks.append(self.loop.create_task(job()))
        self.loop.run_ready()

    def wait(self, seconds):
        for _ in range(round(seconds / 0.005)):
            self.loop.run_ready()
            self.check()
            self.loop.now += 0.005

    def check(self):
        """A note without an answer may or may not be in the Lease."""
        for record in filter(None, map(record_in, self.notes[-2 if self.unanswered else -1 :])):
            for name, created in self.writing.items():
                assert name in record.pods or created < record.created_before

    def close(self):
        for task in self.tasks:
            task.cancel()
        self.loop.run_ready()

    async def _begin(self):
        await self.intents.record()

    async def _publish(self, note):
        self.notes.append(note)
        self.unanswered = True
        await asyncio.sleep(0.01)
        self.unanswered = False


@pytest.mark.parametrize("seed", range(5))
def test_the_lease_covers_every_write_on_its_way(seed):
    rng = random.Random(seed)
    with contextlib.closing(Leader(waiting=0)) as leader:
        for number in range(200):
            leader.waiting[:] = [None] * rng.choice([0, 1000])
            created = int(leader.loop.now) + rng.randint(-5, 6)
            leader.write(f"p{number}", created=created, lasts_s=rng.choice([0.005, 0.05, 3]))
            leader.wait(rng.choice([0, 0.005, 0.1]))
        leader.wait(4)
        assert all(task.done() for task in leader.tasks[1:])


def test_while_few_pods_wait_no_write_waits_for_the_lease():
    with contextlib.closing(Leader(waiting=500)) as leader:
        for number in range(100):
            leader.write(f"p{number}", created=int(leader.loop.now), lasts_s=0.01)
            assert f"p{number}" in leader.writing
            leader.wait(0.1)
        assert len(leader.notes) <= 8


def test_in_a_backlog_pods_share_a_record_that_names_only_them():
    with contextlib.closing(Leader(waiting=20_000)) as leader:
        for number in range(50):
            leader.write(f"p{number}", created=0, lasts_s=1)
        leader.wait(0.05)
        assert len(leader.writing) == 50
        assert len(leader.notes) <= 3
        assert record_in(leader.notes[-1]) == Record(frozenset(leader.writing), frozenset(), 0)
        leader.wait(3)
        assert not record_in(leader.notes[-1]).pods


def test_a_write_that_is_cancelled_stays_in_the_record():
    with contextlib.closing(Leader(waiting=20_000)) as leader:
        leader.write("p", created=0, lasts_s=1)
        leader.wait(0.05)
        leader.tasks[-1].cancel()
        leader.wait(3)
        assert record_in(leader.notes[-1]).pods == {"p"}


def test_a_record_too_long_for_the_lease_stands_for_everything():
    with contextlib.closing(Leader(waiting=20_000)) as leader:
        for number in range(1000):
            leader.write(f"{number:0250}", created=0, lasts_s=1)
        leader.wait(0.05)
        assert len(leader.writing) == 1000
        assert leader.notes[-1] == ""


@pytest.mark.parametrize(
    ("holder", "note"),
    [
        pytest.param("author", "its note", id="the last holder's note is passed on"),
        pytest.param("a-release-without-notes", "", id="one that it only left in place is not"),
    ],
)
async def test_a_new_leader_keeps_the_note_until_it_has_its_own(cluster, monkeypatch, holder, note):
    async def noted():
        return (await cluster.get(LEASE))["metadata"]["annotations"][names.INTENTS]

    monkeypatch.setattr(election, "_LEASE_S", 1)
    folder, name = LEASE.rsplit("/", 1)
    metadata = {"name": name, "annotations": {names.INTENTS: "author its note"}}
    await cluster.create(folder, {"metadata": metadata, "spec": {"holderIdentity": holder}})
    ours = election.Election(asyncio.get_running_loop(), cluster.kube, lambda: None)
    await ours.acquire()
    assert (ours.loose_ends, ours.note, await noted()) == (True, note, f"{ours.identity} {note}")
    await ours.publish("our own")
    assert await noted() == f"{ours.identity} our own"
    await ours.release()


def waiting(name, created):
    manifest = pod(name, gpu=1, spec={"resourceClaims": [{"name": "c", "resourceClaimName": name}]})
    manifest["metadata"]["creationTimestamp"] = timestamp.text(created)
    return as_pod(manifest)


def recorded(created_before):
    return Record(frozenset(["default/p"]), frozenset(["default/c"]), created_before)


@pytest.mark.parametrize(
    ("record", "pods", "claims", "listings"),
    [
        pytest.param(recorded(0), {"p"}, {"c"}, 0, id="what is named, with no listing"),
        pytest.param(recorded(100), {"p", "old"}, {"c", "old"}, 1, id="also the older pods"),
        pytest.param(None, {"old", "new"}, {"old", "new"}, 1, id="all where there is no record"),
    ],
)
async def test_a_takeover_voids_what_the_record_covers(record, pods, claims, listings):
    kube = mock.AsyncMock()
    listing = mock.AsyncMock(return_value=[waiting("old", created=99), waiting("new", created=100)])
    await takeover.void(Writer(kube, mock.AsyncMock()), record, listing)
    written = [call.args[0].split("/default/")[1] for call in kube.patch.await_args_list]
    expected = [*(f"pods/{n}/status" for n in pods), *(f"resourceclaims/{n}" for n in claims)]
    assert (sorted(written), listing.await_count) == (sorted(expected), listings)


@pytest.mark.parametrize(
    ("error", "writes"),
    [
        (KubeError(500, "etcdserver: leader changed"), 2),
        (KubeError(502, "bad gateway"), 2),
        (KubeError(500, "failed calling webhook"), 1),
        (KubeError(404, "not found"), 1),
    ],
)
async def test_a_takeover_writes_again_only_after_an_error_that_passes(error, writes):
    kube = mock.AsyncMock()
    kube.patch.side_effect = [error, None]
    await takeover.void_pods(Writer(kube, mock.AsyncMock()), ["default/p"])
    assert kube.patch.await_count == writes


async def test_a_note_that_comes_amid_a_renewal_is_published_by_the_next_write():
    async def request(method, path, body=None, **_):
        if method == "GET":
            raise KubeError(404, "there is no Lease")
        sent.append(json.dumps(body))
        if len(sent) == 2:
            amid.set()
            await asyncio.sleep(0.01)
        assert len(sent) < 20, "the Lease is written again and again"
        await asyncio.sleep(0)
        return sent[-1].encode()

    sent, amid = [], asyncio.Event()
    kube = mock.Mock(namespace="default", request=request)
    ours = election.Election(asyncio.get_running_loop(), kube, lambda: None)
    await ours.acquire()
    await amid.wait()
    await tasks.race(ours.publish("news"), ours.hold())
    await ours.release()
    assert ["news" in each for each in sent[:3]] == [False, False, True]
