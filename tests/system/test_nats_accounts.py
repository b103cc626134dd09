"""A producer's account: nothing that it writes as an address leads out of it, and all its work still gets through."""

import asyncio
import json

import nats as nats_py
import pytest

from inferbus import AsyncClient, Client, Code, InferError
from inferbus.bus.nats import subjects
from inferbus.bus.nats.watcher import WORKER_GRACE_S
from inferbus.protocol import wire
from inferbus.protocol.messages import TENANT, Request
from inferbus.protocol.tensors import Tensor
from inferbus.system.errors import SetupError
from inferbus_cli.launch.broker_configs import nats_config
from inferbus_cli.launch.local_brokers import find_program
from kit.keys import bearer
from kit.processes import PATIENCE_S, Nats, Process, eventually, free_port, inferbus, is_running
from kit.repository import DECOUPLED, X_TO_Y, add_python
from kit.sequences import DIRECT
from kit.server import floats, serving

MODELS, X = "OBJ_inferbus_v1_models", {"X": floats([1])}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (repository := (folder := tmp_path_factory.mktemp("accounts")) / "models").mkdir()
    add_python(repository, "echo")
    add_python(repository, "tally", "tally", DIRECT)
    add_python(repository, "torrent", "torrent", X_TO_Y + DECOUPLED)
    flags = ["--producer=alice", "--producer=bob", f"--model-cache-dir={folder / 'cache'}"]
    with serving("up", repository, *flags) as server:
        urls = json.loads(server.cluster_file.read_text())["producers"]
        server.alice, server.bob = urls["producer-alice"], urls["producer-bob"]
        command(server, "models", "push", add_python(folder / "own", "pushed"))
        yield server


def command(server, *arguments):
    done = inferbus(*arguments, INFERBUS_CLUSTER_FILE=str(server.cluster_file))
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


@pytest.fixture
async def connect():
    clients = []

    async def connected(url):
        clients.append(await nats_py.connect(url, inbox_prefix=f"_INBOX.{url.split(':')[1].lstrip('/')}"))
        return clients[-1]

    yield connected
    for client in clients:
        await client.close()


async def listening(client, addresses):
    heard = []

    async def hear(message):
        heard.append(message.subject)

    for address in addresses:
        await client.subscribe(address, cb=hear)
    await client.flush()
    return heard


def envelope(sender):
    return wire.pack_envelope(sender, [wire.pack_request(1, Request("echo", []), [])])


async def test_a_reply_address_changes_no_stream_and_reaches_no_one_else(server, connect):
    operator, alice, bob = [await connect(url) for url in (server.nats_url, server.alice, server.bob)]
    async with AsyncClient(server.alice) as client:
        job = await client.jobs.submit("echo", [{"X": [1]}])
        assert len([row async for row in client.jobs.results(job.id)]) == 1

    async def stored():
        streams = await operator.jetstream().streams_info()
        kept = [each for each in streams if each.config.name in (MODELS, "inferbus_jobs_v1_data")]
        return {each.config.name: (each.state.first_seq, each.state.last_seq) for each in kept}

    before = await stored()
    assert len(before) == 2
    inboxes = ["_INBOX.producer-alice.x", subjects.inbox("producer-alice.x")]
    addresses = [*inboxes, "_INBOX.worker.x", "$O.inferbus_v1_models.C.x", "inferbus.v1.jobstore.data.x.0"]
    addresses += [f"$JS.API.STREAM.{action}.{stream}" for action in ("PURGE", "MSG.DELETE") for stream in before]
    addresses += ["inferbus.v1.jobs.alice.cancel"]
    overheard = [await listening(operator, addresses), await listening(alice, inboxes)]
    replies = await bob.subscribe(subjects.inbox("producer-bob.me"))
    await bob.publish(subjects.requests("echo"), envelope("producer-bob.me"))
    worker = wire.unpack((await replies.next_msg(PATIENCE_S)).data, wire.Envelope).sender
    answered = [subjects.requests("echo"), subjects.requests("echo", background=True), subjects.roll_call("echo")]
    answered += [subjects.tensor_reads(worker), "inferbus.v1.jobs.bob.list"]
    answered += [
        f"$JS.API.{kind}" for kind in ("STREAM.INFO.inferbus_v1_echo", "CONSUMER.INFO.inferbus_v1_echo.workers")
    ]
    for subject in answered:
        for address in addresses:
            await bob.publish(subject, b"", reply=address)
        await bob.request(subject, b"", PATIENCE_S)  # its own address works, and is answered after the others
    assert await stored() == before
    await alice.flush()
    await asyncio.sleep(0)
    assert overheard == [[], []]


async def test_a_producer_cannot_name_another_as_the_sender(server, connect):
    alice, bob = await connect(server.alice), await connect(server.bob)
    heard = await listening(alice, [subjects.inbox("producer-alice.x")])
    await bob.request(subjects.requests("echo"), envelope("producer-alice.x"), PATIENCE_S)
    await asyncio.to_thread(server.wait_for_log, "producer-bob gave the sender producer-alice.x")
    await alice.flush()
    assert heard == []


def advance(client, key, **parameters):
    return client.infer("tally", X, parameters={"sequence_id": key, **parameters})["Y"].item()


def test_a_producer_cannot_continue_or_restart_the_sequence_of_another(server):
    with Client(server.alice) as alice, Client(server.bob) as bob:
        assert advance(alice, 7, sequence_start=True) == 1
        for claim in ({}, {TENANT: "alice"}, {TENANT: "alice", "sequence_start": True}):
            with pytest.raises(InferError, match="use another"):
                advance(bob, 7, **claim)
        assert advance(alice, 7, sequence_end=True) == 2


async def test_a_stream_gets_its_credit_and_its_cancellation(server, tmp_path):
    tally, replies = tmp_path / "tally", asyncio.Queue()
    wide = [Tensor("X", "FP32", (2**14,), bytes(2**16))]
    request = Request("torrent", wide, parameters={"count": 10**9, "tally": str(tally)}, streamed=True)
    async with AsyncClient(server.alice) as alice:
        call = (await alice._connect()).call(request, replies.put_nowait)
        for _ in range(100):  # three times what a model may send without credit
            assert (await replies.get()).error is None
        call.cancel()
        await asyncio.to_thread(eventually, lambda: tally.read_bytes().endswith(b"!"))


def test_a_model_that_has_no_queue_is_unknown_without_a_roll_call(server):
    with Client(server.alice) as alice, pytest.raises(InferError) as unknown:
        alice.infer("absent", X, timeout_s=WORKER_GRACE_S - 1)
    assert unknown.value.code is Code.NOT_FOUND


def test_a_producer_works_on_across_a_restart_of_nats(server, threads, gate):
    with Client(server.alice) as alice:
        job = alice.jobs.submit("echo", [{"X": [5]}])
        held = threads.submit(alice.infer, "echo", X, parameters=gate.parameters)
        gate.wait_until("entered")
        (nats,) = server.descendants("--config")
        nats.kill()
        eventually(lambda: not is_running(nats))
        gate.open()
        assert held.result(PATIENCE_S)["Y"].item() == 1
        assert [row.outputs["Y"].item() for row in alice.jobs.results(job.id)] == [5]


def test_a_producer_cannot_continue_the_sequence_of_a_gateways_tenant(server):
    """Last, since from here on the gateway asks for keys."""
    key = bearer(command(server, "keys", "create", "carol", "--role=infer", "--models=*"))
    eventually(lambda: server.get("/v2/models/tally").status == 401)
    assert server.infer("tally", X, sequence_id="s", sequence_start=True, headers=key)["Y"].item() == 1
    with Client(server.bob) as bob, pytest.raises(InferError, match="use another"):
        advance(bob, "carol/s", **{TENANT: "carol"})
    assert server.infer("tally", X, sequence_id="s", sequence_end=True, headers=key)["Y"].item() == 2


async def test_what_was_stored_under_the_default_account_is_kept(tmp_path, connect):
    with Nats(tmp_path) as before:
        client = await nats_py.connect(before.url)
        await client.jetstream().add_stream(name="kept", subjects=["kept"])
        await client.jetstream().publish("kept", b"a row")
        await client.close()
    for count in (2, 3):
        address = f"127.0.0.1:{free_port()}"
        passwords = {"operator": "secret", "producer": "other"}
        config = nats_config(passwords, tmp_path, storage_key="", sync_each_write=False, listen=address)
        (tmp_path / "nats.conf").write_text(config)
        with Process([find_program("nats-server"), "--config", tmp_path / "nats.conf"], tmp_path / "log") as after:
            after.wait_for_log("Server is ready")
            client = await connect(f"nats://operator:secret@{address}")
            assert (await client.jetstream().get_msg("kept", 1)).data == b"a row"
            assert (await client.jetstream().publish("kept", b"more")).seq == count
            await client.close()


def test_an_encrypted_store_of_the_default_account_is_refused_and_left_alone(tmp_path):
    nats_config({}, tmp_path, storage_key="k" * 32, sync_each_write=False)
    (stream := tmp_path / "jetstream/$G/streams/kept").mkdir(parents=True)
    with pytest.raises(SetupError, match="cannot move"):
        nats_config({}, tmp_path, storage_key="k" * 32, sync_each_write=False)
    assert stream.resolve() == stream
