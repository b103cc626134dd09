"""What the generated NATS users can and cannot do, on the real server that `inferbus up` runs."""

import asyncio
import contextlib
import json
from pathlib import Path

import nats as nats_py
import numpy as np
import pytest

from inferbus import AsyncClient, Client, Code, InferError
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats_users import sent_by
from inferbus.protocol import wire
from inferbus.transfer import handover
from inferbus_cli.launch.nats_store import LIMIT_VARIABLE
from inferbus_cli.settings.brokers import NatsSettings
from kit.links import connected_link
from kit.repository import BATCHED, add_python, parameter
from kit.sequences import DIRECT
from kit.server import floats, serving

QUEUE, MODELS = subjects.stream("double"), "OBJ_inferbus_v1_models"
LARGE = np.arange(2**19, dtype=np.float32).reshape(1, -1)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (repository := tmp_path_factory.mktemp("users") / "models").mkdir()
    add_python(repository, "double", config=BATCHED + parameter("factor", 2))
    add_python(repository, "tally", "tally", DIRECT)
    with serving("up", repository, "--producer=alice", "--producer=bob") as server:
        server.producers = json.loads(server.cluster_file.read_text())["producers"]
        (nats,) = server.descendants("--config")
        server.nats_config = Path(nats.cmdline()[-1])
        yield server


def url_of(server, user):
    config = json.loads(server.nats_config.read_text().replace(f"${LIMIT_VARIABLE}", "0"))
    users = [one for each in config["accounts"].values() for one in each["users"]]
    (password,) = (each["password"] for each in users if each["user"] == user)
    return f"nats://{user}:{password}@{server.nats_url.rpartition('@')[2]}"


def violations(server):
    return server.nats_config.with_name("nats.log").read_text().count(" Violation")


@contextlib.asynccontextmanager
async def raw(url):
    """A plain NATS client, and the refusals that it has had."""
    refusals = []

    async def note(error):
        refusals.append(str(error))

    client = await nats_py.connect(url, error_cb=note)
    yield client, refusals
    await client.close()


async def test_a_producer_does_all_its_work_with_no_refusal(server, monkeypatch, gate):
    async def out_of_reach(*_):
        return None

    monkeypatch.setattr(handover.HandoverClient, "receive", out_of_reach)  # as from another host
    monkeypatch.setattr(handover.HandoverServer, "start", lambda _: None)
    before = violations(server)
    async with AsyncClient(server.producers["producer-alice"]) as alice:
        assert np.array_equal((await alice.infer("double", {"X": LARGE}))["Y"], LARGE * 2)
        for flag, total in (("sequence_start", 3), ("sequence_end", 6)):
            answer = await alice.infer("tally", {"X": floats([3])}, parameters={"sequence_id": 5, flag: True})
            assert answer["Y"].item() == total
        assert [row.outputs["Y"].item() async for row in alice.map("double", [{"X": [1]}, {"X": [2]}])] == [2, 4]
        job = await alice.jobs.submit("double", [{"X": LARGE[0]}] * 2)
        assert [row.outputs["Y"][-1] async for row in alice.jobs.results(job.id)] == [LARGE[0, -1] * 2] * 2
        with pytest.raises(InferError) as late:
            await alice.infer("double", {"X": floats([1])}, parameters=gate.parameters, timeout_s=0.2)
        assert late.value.code is Code.DEADLINE_EXCEEDED
        gate.open()
        assert server.infer("double", {"X": LARGE})["Y"][0, 1] == 2
    assert violations(server) == before


def test_a_producer_has_only_its_own_jobs(server):
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(Client(url)) for url in (server.nats_url, *server.producers.values())]
        jobs = [client.jobs.submit("double", [{"X": [1]}], key="same") for client in clients]
        for client, own in list(zip(clients, jobs, strict=True))[1:]:
            assert [job.id for job in client.jobs.list() if job.key == "same"] == [own.id]
            for other in (job for job in jobs if job is not own):
                with pytest.raises(InferError, match="no job"):
                    list(client.jobs.results(other.id))


async def test_a_producer_that_listens_everywhere_hears_nothing_of_others(server):
    heard = []

    async def hear(message):
        heard.append(message.subject)

    everywhere = [">", "*.>", "inferbus.>", "_INBOX.>", "_INBOX.*.>", "$JS.>", "$O.>", "inferbus.v1.*.*"]
    everywhere += ["inferbus.v1.inbox.*.*", "inferbus.v1.inbox.producer-alice.*", "inferbus.v1.tensor.*.*.read"]
    everywhere += [subjects.requests("double"), "inferbus.v1.jobs.alice.*", "inferbus.v1.sequence.tally.*"]
    async with raw(server.producers["producer-bob"]) as (bob, refusals):
        for subject in [*everywhere, "inferbus.v1.inbox.producer-bob.*", "_INBOX.producer-bob.>"]:
            await bob.subscribe(subject, cb=hear)
        await bob.flush()
        async with AsyncClient(server.producers["producer-alice"]) as alice:
            await alice.infer("double", {"X": LARGE})
            await alice.jobs.submit("double", [{"X": [1]}])
        await bob.publish(own := "_INBOX.producer-bob.me", b"")
        while not heard:
            await asyncio.sleep(0.01)
    assert heard == [own] and len(refusals) == len(everywhere)


_STEALING = [
    f"$JS.API.CONSUMER.MSG.NEXT.{QUEUE}.workers",
    f"$JS.API.CONSUMER.CREATE.{QUEUE}",
    f"$JS.API.CONSUMER.DURABLE.CREATE.{QUEUE}.mine",
    f"$JS.ACK.{QUEUE}.workers.1.1.1.1.0",
    "inferbus.v1.inbox.producer-alice.x",
    "$O.inferbus_v1_models.M.cHVzaGVk",
    f"$JS.API.STREAM.MSG.GET.{MODELS}",
    f"$JS.API.STREAM.MSG.DELETE.{MODELS}",
    f"$JS.API.STREAM.PURGE.{MODELS}",
    f"$JS.API.STREAM.UPDATE.{MODELS}",
]
_ADMINISTERING = [f"$JS.API.STREAM.{action}.{QUEUE}" for action in ("DELETE", "PURGE", "SNAPSHOT")]
_PRYING = [
    *(
        f"$JS.API.STREAM.MSG.{action}.{stream}"
        for action in ("GET", "DELETE")
        for stream in (QUEUE, "inferbus_jobs_v1_data")
    ),
    *(f"$JS.API.STREAM.INFO.{stream}" for stream in ("inferbus_jobs_v1_record", "inferbus_jobs_v1_work", MODELS)),
    f"$JS.API.DIRECT.GET.{QUEUE}",
    "$JS.API.STREAM.CREATE.copy",
    "$JS.API.STREAM.LIST",
    f"$JS.API.STREAM.UPDATE.{QUEUE}",
    "inferbus.v1.jobs.alice.results",
    "inferbus.v1.jobs.=.list",
    "inferbus.v1.jobstore.record.alice.x",
    "inferbus.v1.tensor.producer-alice.x.read",
    "_INBOX.producer-alice.x.request.y",
    "_INBOX.worker.x.pull.y",
    "_INBOX.worker.x.request.y",
    sent_by("producer-alice", subjects.requests("double")),
]


@pytest.mark.parametrize(
    ("user", "forbidden"),
    [
        ("producer", _PRYING + _STEALING + _ADMINISTERING),
        ("producer-bob", _PRYING + _STEALING + _ADMINISTERING),
        ("gateway", _STEALING + _ADMINISTERING),
        ("worker", _ADMINISTERING),
    ],
)
async def test_a_user_is_refused_what_its_role_does_not_need(server, user, forbidden):
    async with raw(url_of(server, user)) as (client, refusals):
        for subject in forbidden:
            await client.publish(subject, b"")
        await client.publish(subjects.roll_call("double"), b"")
        await client.flush()
        await client.flush()
    assert [refusal.split('"')[1] for refusal in refusals] == [subject.lower() for subject in forbidden]


async def test_a_reply_does_not_show_the_name_under_which_its_worker_calls_models(server):
    """With that, a producer could cancel the steps of others' ensembles, or have them answered wrongly."""
    async with raw(server.nats_url) as (operator, _), AsyncClient(server.producers["producer"]) as producer:
        replies = await operator.subscribe("inferbus.v1.inbox.producer.*")
        await operator.flush()
        await producer.infer("double", {"X": floats([1])})
        worker = wire.unpack((await replies.next_msg(30)).data, wire.Envelope).sender
        assert worker.startswith("worker.")
        with pytest.raises(nats_py.errors.NoRespondersError):
            await operator.request(subjects.inbox(worker), b"", 30)


async def test_a_refused_question_names_the_user(server):
    async with connected_link(NatsSettings(nats=server.producers["producer-bob"])) as link:
        with pytest.raises(nats_py.errors.Error, match="does not let the user 'producer-bob'"):
            await link.request(f"$JS.API.STREAM.MSG.GET.{QUEUE}", b"", 1)


async def test_a_producer_learns_that_its_request_was_lost_without_reading_the_queue(server):
    stream = subjects.stream("idle")
    async with (
        raw(server.nats_url) as (operator, _),
        connected_link(NatsSettings(nats=server.producers["producer"])) as link,
    ):
        await operator.jetstream().add_stream(
            name=stream, subjects=[sent_by("*", subjects.requests("idle"))], storage="memory"
        )
        first, second = [await link.request(subjects.requests("idle"), b"x", 30) for _ in range(2)]

        async def lost():
            return [await jetstream.has_lost(link, stream, ack, b"x") for ack in (first, second)]

        assert await lost() == [False, False]
        await operator.jetstream().delete_msg(stream, 1)
        assert await lost() == [True, False]
        await operator.jetstream().delete_stream(stream)
        assert await lost() == [True, True]
