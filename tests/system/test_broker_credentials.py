"""Every way to sign in to NATS and Redis, against real servers that demand it."""

import base64
import json
import os

import nkeys
import pytest
import trustme

import inferbus
from inferbus.bus.nats.link import Link
from inferbus.system.errors import InferError, SetupError
from inferbus.system.urls import nats_urls
from inferbus_cli.launch import build_worker
from inferbus_cli.launch.connect import connected_registry, nats_url, redis_url
from inferbus_cli.launch.local_brokers import find_program
from inferbus_cli.settings.brokers import Brokers
from inferbus_cli.settings.compound_flags import RedisCache
from inferbus_workers.cache import stores
from kit import processes
from kit.containers import ROOT
from kit.links import connected_link
from kit.processes import Process, free_port
from kit.server import Server, floats

AWKWARD = "p@ss/w:rd,#?%20"


def nats_server(folder, **options):
    port, config = free_port(), folder / "nats.conf"
    config.write_text(json.dumps({"listen": f"127.0.0.1:{port}", **options}))
    server = Process([find_program("nats-server"), "--config", config], folder / "nats.log")
    server.wait_for_log("Server is ready")
    server.address = f"127.0.0.1:{port}"
    return server


def written(path, text):
    path.write_bytes(text.encode())
    return str(path)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("a b,c@d"), trustme.CA()
    blobs = {"ca": authority.cert_pem, "stranger": trustme.CA().cert_pem}
    for name, identity in (("server", "127.0.0.1"), ("client", "client.example")):
        issued = authority.issue_cert(identity)
        blobs |= {name: issued.cert_chain_pems[0], f"{name}-key": issued.private_key_pem}
    return {name: written(folder / f"{name}.pem", blob.bytes().decode()) for name, blob in blobs.items()}


@pytest.fixture(scope="module")
def mutual(tmp_path_factory, pem):
    """The settings for a NATS and a Redis that demand both a certificate and a password."""
    folder, port = tmp_path_factory.mktemp("mutual"), free_port()
    tls = {
        "cert_file": pem["server"],
        "key_file": pem["server-key"],
        "ca_file": pem["ca"],
        "verify": True,
        "timeout": 30,
    }
    options = {
        "authorization": {"user": "me", "password": AWKWARD, "timeout": 30},
        "jetstream": {"store_dir": str(folder)},
    }
    redis = [
        *(find_program("redis-server"), "--bind", "127.0.0.1", "--port", 0, "--tls-port", port, "--dir", folder),
        *("--tls-cert-file", pem["server"], "--tls-key-file", pem["server-key"], "--tls-ca-cert-file", pem["ca"]),
        *(
            "--user",
            "default",
            "off",
            "--user",
            "me",
            "on",
            f">{AWKWARD}",
            "~inferbus*",
            "~{inferbus*",
            "&*",
            "+@all",
            "-@dangerous",
        ),
    ]
    files = {"ca": pem["ca"], "cert": pem["client"], "key": pem["client-key"]}
    files["password"] = written(folder / "password", f"\ufeff{AWKWARD}\r\n")
    with nats_server(folder, tls=tls, **options) as nats, Process(redis, folder / "redis.log") as started:
        started.wait_for_log("Ready to accept")
        settings = {f"{broker}_{name}_file": path for broker in ("nats", "redis") for name, path in files.items()}
        yield settings | {"nats": f"tls://me@{nats.address}", "redis": f"rediss://me@127.0.0.1:{port}"}


def test_servers_commands_and_the_client_work_over_mutual_tls(mutual, tmp_path, monkeypatch):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in mutual.items()]
    worker = [*processes.INFERBUS, "worker", f"--model-repository={ROOT / 'examples/models'}", *flags]
    with Process(worker, tmp_path / "worker.log") as working, Server("gateway", tmp_path, *flags) as gateway:
        assert gateway.infer("scaled_total", {"values": floats([1, 2])})["total"].item() == 30
        with inferbus.Client(nats_url(Brokers(**mutual))) as client:
            assert client.infer("scaled_total", {"values": floats([1, 2])})["total"].item() == 30
        for name, value in mutual.items():
            monkeypatch.setenv(f"INFERBUS_{name.upper()}", value)
        with inferbus.Client() as client:
            assert client.infer("scaled_total", {"values": floats([1, 2])})["total"].item() == 30
        for command in (["audit"], ["jobs", "list"]):  # one for each broker
            listing = processes.inferbus(*command, "--json")
            assert isinstance(json.loads(listing.stdout), list) and not listing.stderr
    assert "p@ss" not in working.log + gateway.log and "p%40ss" not in working.log + gateway.log


@pytest.mark.parametrize("broker", ["nats", "redis"])
@pytest.mark.parametrize("mistake", ["no certificate", "another authority", "another name", "wrong password"])
async def test_a_refused_connection_says_why(mutual, pem, tmp_path, broker, mistake):
    changes, words = {
        "no certificate": (
            {f"{broker}_cert_file": "", f"{broker}_key_file": ""},
            "certificate|closed|reset",
        ),
        "another authority": ({f"{broker}_ca_file": pem["stranger"]}, "certificate verify failed"),
        "another name": ({broker: mutual[broker].replace("127.0.0.1", "localhost")}, "mismatch"),
        "wrong password": ({f"{broker}_password_file": written(tmp_path / "p", "guess")}, "Authorization|invalid user"),
    }[mistake]
    with pytest.raises(InferError, match=words) as refusal:
        async with (connected_link if broker == "nats" else connected_registry)(Brokers(**mutual | changes)):
            pass
    assert "p%40ss" not in str(refusal.value)


@pytest.mark.parametrize(
    ("host", "authority", "kept"),
    [("127.0.0.1", "ca", b"1"), ("127.0.0.1", "stranger", None), ("localhost", "ca", None)],
)
async def test_the_response_cache_uses_tls_and_checks_its_server(mutual, pem, monkeypatch, host, authority, kept):
    monkeypatch.setattr(stores, "REDIS_TIMEOUT_S", 30)
    options = {"host": host, "port": mutual["redis"].rpartition(":")[2], "user": "me", "password": AWKWARD}
    options |= {"cacert": pem[authority], "cert": pem["client"], "key": pem["client-key"]}
    store = build_worker._store(RedisCache(**options))
    await store.put(b"inferbus:cached", b"1")
    assert await store.get(b"inferbus:cached") == kept
    with pytest.raises(SetupError, match="PEM certificate and its own key"):
        build_worker._store(RedisCache(**options | {"key": pem["server-key"]}))


async def test_a_url_that_asks_for_tls_never_falls_back_on_plain_text(nats, pem):
    for url in (f"tls://127.0.0.1:{nats.port}", nats_urls(nats.url, {"nats_ca_file": pem["ca"]})):
        with pytest.raises(InferError, match="secure connection"):
            await Link(url).connect()


def key_pair(prefix):
    return nkeys.from_seed(bytearray(nkeys.encode_seed(os.urandom(32), prefix)))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": claims | {"version": 2}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def demanding(way):
    """A server's options, and the text of a file that satisfies it."""
    operator, account, user = map(
        key_pair, (nkeys.PREFIX_BYTE_OPERATOR, nkeys.PREFIX_BYTE_ACCOUNT, nkeys.PREFIX_BYTE_USER)
    )
    if way == "password":
        return {"authorization": {"token": (token := AWKWARD + os.urandom(4).hex())}}, token
    if way == "nkey":
        return {"authorization": {"users": [{"nkey": user.public_key.decode()}]}}, user.seed.decode()
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    accounts = {account.public_key.decode(): jwt(operator, account, type="account", limits=unlimited | {"conn": -1})}
    options = {"operator": jwt(operator, operator, type="operator"), "resolver": "MEMORY", "resolver_preload": accounts}
    blocks = {"NATS USER JWT": jwt(account, user, type="user", **unlimited), "USER NKEY SEED": user.seed.decode()}
    return options, "".join(
        f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n" for name, text in blocks.items()
    )


@pytest.mark.parametrize("way", ["password", "nkey", "creds"], ids=["token", "nkey", "creds"])
async def test_a_token_an_nkey_or_a_creds_file_signs_in(tmp_path, way):
    options, text = demanding(way)
    with nats_server(tmp_path, **options) as server:

        def using(text):
            return connected_link(Brokers(nats=server.address, **{f"nats_{way}_file": written(tmp_path / "f", text)}))

        for saved in (text, "\ufeff" + f"{text}\n".replace("\n", "\r\n")):
            async with using(saved) as link:
                assert link.connected and AWKWARD not in link.id
        with pytest.raises(InferError, match="Authorization"):
            async with using(demanding(way)[1]):
                pass


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"nats_creds_file": __file__}, "holds no user JWT"),
        ({"nats_nkey_file": __file__}, "holds no user seed"),
        ({"nats_ca_file": __file__}, "as PEM"),
        ({"redis_cert_file": __file__}, "expected a PEM certificate"),
        ({"redis_key_file": __file__}, "needs its certificate"),
        ({"nats_password_file": "/dev/null"}, "is empty"),
        ({"redis_password_file": "missing"}, "No such file"),
        ({"nats": "nats://me:se/cret@127.0.0.1:1"}, "%2F"),
        ({"nats": "nats://127.0.0.1:1?cafile=secret"}, "unknown option"),
        ({"nats": "ws://127.0.0.1:1"}, "begins with nats:// or tls://"),
        ({"redis": "redis://127.0.0.1:1?ssl_ca_certs=x"}, "rediss://"),
    ],
)
def test_a_wrong_file_or_url_is_refused_before_connecting(settings, words):
    brokers = Brokers(**{"nats": "nats://127.0.0.1:1", "redis": "redis://127.0.0.1:1"} | settings)
    with pytest.raises(SetupError, match=words) as refusal:
        nats_url(brokers), redis_url(brokers)
    assert "cret" not in str(refusal.value)
