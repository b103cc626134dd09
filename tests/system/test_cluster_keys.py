"""`inferbus keys`, and two gateways that follow it through Redis."""

import json
import re
import time
from contextlib import ExitStack

import pytest
from redis import Redis as RedisClient

from inferbus.bus.nats.key_mark import NatsKeyMark
from inferbus.bus.nats_users import KEYS_STREAM
from inferbus.system.errors import SetupError
from inferbus.system.tasks import poll_until
from inferbus.transfer.pool import Pool
from inferbus_cli.launch.build_access import following_keys, warn_of_open_ports
from inferbus_cli.launch.connect import joined
from inferbus_cli.main import main
from inferbus_cli.settings.server import GatewaySettings
from inferbus_gateway.access.guard import Keyring
from inferbus_gateway.access.identity import ANYONE
from inferbus_gateway.access.key_file import read_access_config
from kit.keys import add_key, bearer
from kit.processes import INFERBUS, PATIENCE_S, Nats, Process, Redis, eventually, free_port, inferbus, is_listening
from kit.repository import add_python
from kit.sequences import OLDEST
from kit.server import Server, floats, json_request

INFER = "/v2/models/echo/infer"


@pytest.fixture
def keys(capsys):
    """Runs the command in this process, and gives what it printed."""

    def run(*arguments):
        main(["keys", *map(str, arguments)])
        return capsys.readouterr().out.strip()

    return run


def statuses(gateways, secret):
    return [gateway.post(INFER, json_request(1), bearer(secret)).status for gateway in gateways]


def test_keys_and_limits_hold_on_every_gateway_through_revocation_and_the_loss_of_redis(tmp_path, nats, redis, keys):
    models, at = add_python(tmp_path / "models", "echo").parent, f"--redis={redis.url}"
    add_python(models, "tally", "tally", OLDEST)
    brokers = [at, f"--nats={nats.url}"]
    with ExitStack() as stack:
        stack.enter_context(Process([*INFERBUS, "worker", f"--model-repository={models}", *brokers], tmp_path / "log"))
        two = [stack.enter_context(each) for each in [Server("gateway", tmp_path, *brokers) for _ in range(2)]]
        assert statuses(two, "") == statuses(two, "anything") == [200, 200]

        made = inferbus("keys", "create", "first", "--role", "infer", "--models", "ec*", "--rate", "5000", at)
        assert re.fullmatch(r"ibk1_[0-9a-f]{64}\n", made.stdout), made.stderr
        first = made.stdout.strip()
        eventually(lambda: statuses(two, "") + statuses(two, first) == [401, 401, 200, 200])
        assert all("every caller needs" in text for text in (made.stderr, two[0].log, two[1].log))
        keys("revoke", "first", at)
        time.sleep(2)  # the promise itself
        assert statuses(two, first) == statuses(two, "") == [401, 401]

        ann, bob = keys("create", "ann", "--rate=1000", "--max-in-flight=8", at), keys("create", "bob", at)
        eventually(lambda: statuses(two, bob) == [200, 200])
        with two[0].stream(**bearer(ann)) as stream:  # some of these wait for Redis
            for number in range(8):
                stream.send("tally", floats([1]), sequence_id=1, sequence_start=number == 0, sequence_end=number == 7)
            assert stream.take(8) == list(range(1, 9))
        job = two[0].post("/v2/models/echo/jobs", {"key": "k", "rows": [{"X": [1]}], "more": True}, bearer(ann)).json
        for method, tail in (("GET", ""), ("GET", "/results"), ("POST", "/rows"), ("POST", "/cancel")):
            asked = (method, f"/v2/jobs/{job['id']}{tail}", {"first": 1, "rows": []} if tail == "/rows" else None)
            assert [two[1].send(*asked, bearer(each)).status for each in (bob, ann)] == [404, 200]
        assert [len(two[1].send("GET", "/v2/jobs", None, bearer(each)).json["jobs"]) for each in (bob, ann)] == [0, 1]
        keys("limit", "bob", "--rate=0.001", "--burst=3", at)
        eventually(lambda: statuses(two, bob) == [429, 429])
        assert two[0].post("/v2/models/echo/jobs", {"rows": [{"X": [1]}]}, bearer(bob)).status == 429

        recorded = json.loads(inferbus("audit", "--json", "--action=key.*", at).stdout)
        assert [(each["action"], each["target"]) for each in recorded[:2]] == [
            ("key.create", "first"),
            ("key.revoke", "first"),
        ]
        with RedisClient.from_url(redis.url) as client:
            stored = b"".join(client.dump(name) or b"" for name in client.keys("*access*"))
        assert ann[5:].encode() not in stored and ann not in two[0].log

        redis.stop()
        assert [statuses(two, each) for each in (ann, first, "unknown", "")] == [[200, 200], *[[401, 401]] * 3]
        stack.enter_context(Redis(tmp_path, redis.port))
        eventually(lambda: len(json.loads(keys("list", "--json", at))["keys"]) == 3)
        assert [statuses(two, each) for each in (ann, first, "")] == [[200, 200], [401, 401], [401, 401]]

        with RedisClient.from_url(redis.url) as client:
            eventually(lambda: client.hexists("{inferbus:v1}:orders", "keys-required"))
            for gateway in two:
                gateway.stop()
            client.flushall()
            eventually(lambda: client.hexists("{inferbus:v1}:orders", "keys-required"))
        assert statuses([stack.enter_context(Server("gateway", tmp_path, *brokers))], "") == [401]


def test_a_cluster_that_has_had_keys_stays_closed_until_its_operator_opens_it(tmp_path, nats, redis, keys, capsys):
    at, brokers = f"--redis={redis.url}", [f"--redis={redis.url}", f"--nats={nats.url}"]

    def gateway():
        return Server("gateway", tmp_path, *brokers, "--min-workers=0")

    def status(server, secret=""):
        return server.send("GET", "/v2", None, bearer(secret)).status

    keys("create", "lost", *brokers)  # while no gateway runs
    with ExitStack() as stack, RedisClient.from_url(redis.url) as client:
        client.flushall()
        with gateway() as closed:
            assert status(closed) == 401
            closed.wait_for_log("inferbus keys create.*inferbus keys open")
            secret = keys("create", "new", at)
            eventually(lambda: status(closed, secret) == 200)
            with pytest.raises(SystemExit):
                keys("open", *brokers)
            assert "'new'] still work" in capsys.readouterr().err
            keys("revoke", "new", at)
            keys("open", *brokers)
            with gateway() as opened:
                assert (status(opened), status(closed), status(closed, secret)) == (200, 401, 401)
                keys("create", "again", at)  # which leaves it to the gateways to tell NATS
                eventually(lambda: status(opened) == 401 and any(tmp_path.glob(f"jetstream/*/streams/{KEYS_STREAM}")))
                assert status(opened, secret) == 401
        client.flushall()
        nats.stop()
        ports = f"--http-port={(port := free_port())}", "--allow-grpc=false", "--allow-metrics=false"
        unsure = Process([*INFERBUS, "gateway", *brokers, *ports], tmp_path / "unsure.log")
        stack.enter_context(unsure)
        eventually(lambda: is_listening(port))
        assert closed.send("GET", "/v2", address=f"127.0.0.1:{port}").status == 503
        stack.enter_context(Nats(tmp_path, nats.port))
        eventually(lambda: closed.send("GET", "/v2", address=f"127.0.0.1:{port}").status == 401)


async def test_an_open_gateway_that_has_lost_redis_learns_of_a_first_key_from_nats(nats, redis):
    async with (
        joined(settings := GatewaySettings(nats=nats.url, redis=redis.url), Pool()) as (bus, registry),
        following_keys(settings, bus, registry) as tenancy,
    ):
        await poll_until(lambda: tenancy.keyring.is_known, PATIENCE_S)
        assert tenancy.keyring.identify(None) is ANYONE
        redis.stop()
        await NatsKeyMark(bus.link).set()
        await poll_until(lambda: tenancy.keyring.is_closed, PATIENCE_S)
        assert tenancy.keyring.is_closed


@pytest.mark.parametrize(
    ("has_keys", "settings", "words"),
    [
        (False, {}, ""),
        (False, {"grpc_address": "0.0.0.0"}, "there are no keys"),
        (True, {"http_address": "::"}, "the metrics port"),
        (True, {"http_address": "::", "metrics_address": "localhost"}, ""),
        (True, {"http_address": "::", "metrics_require_key": True}, ""),
    ],
)
async def test_a_port_that_the_network_can_use_without_a_key_is_warned_of(caplog, has_keys, settings, words):
    keyring = Keyring(time.time)
    keyring.close() if has_keys else keyring.open()
    await warn_of_open_ports(GatewaySettings(**settings), keyring)
    assert words in caplog.text and len(caplog.records) == bool(words)


def test_the_command_keeps_a_private_file_of_hashes_and_lists_it(tmp_path, keys):
    at = f"--keys-file={(path := tmp_path / 'keys.json')}"
    secret = keys("create", "ci", "--role=Deploy", "--models=a-*,b", "--expires=90d", "--model-rate=b=2", at)
    keys("create", "ci-2", "--tenant=ci", "--rate=5", "--max-in-flight=3", at)
    keys("limit", "ci", "--max-in-flight=none", at)
    keys("revoke", "ci", at)
    listed = json.loads(keys("list", "--json", at))
    assert [(key["name"], key["tenant"], key["role"], key["models"], key["state"]) for key in listed["keys"]] == [
        ("ci", "ci", "deploy", ["a-*", "b"], "revoked"),
        ("ci-2", "ci", "infer", ["*"], "active"),
    ]
    assert listed["limits"]["ci"].items() >= {"rate": 5, "max_in_flight": None, "model_rates": {"b": 2}}.items()
    assert secret not in path.read_text() and path.stat().st_mode & 0o077 == 0
    table = keys("list", at)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert keys("list", at) == table and "b=2" in table


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["create", "old"], "there is a key called 'old'"),
        (["create", "two\nlines"], "printable"),
        (["create", "new", "--rate=0"], "'rate'.*greater than 0"),
        (["create", "new", "--rate=nan"], "'rate'"),
        (["create", "new", "--burst=5"], "needs a rate"),
        (["create", "new", "--models="], "'models.0'"),
        (["create", "new", "--expires=2020-01-01"], "has passed"),
        (["create", "new", "--expires=soon"], "such as 90d"),
        (["limit", "*", "--max-in-flight=1"], "may only be rates"),
        (["revoke", "absent"], "no key called 'absent'"),
    ],
)
def test_a_mistake_prints_no_key_and_changes_nothing(tmp_path, capsys, arguments, words):
    add_key(path := tmp_path / "keys.json", "old")
    before = path.read_bytes()
    with pytest.raises(SystemExit):
        main(["keys", *arguments, f"--keys-file={path}"])
    printed = capsys.readouterr()
    assert (printed.out, path.read_bytes()) == ("", before) and re.search(words, printed.err)


def test_with_no_cluster_it_names_the_file_that_serve_takes(keys, capsys):
    with pytest.raises(SystemExit):
        keys("create", "first")
    assert "--keys-file" in capsys.readouterr().err


@pytest.mark.parametrize("text", [None, "", "[]", '{"format": 2}', '{"limits": {"a": {"rat": 1}}}'])
def test_a_keys_file_that_is_missing_or_misspelt_is_an_error(tmp_path, text):
    if text is not None:
        (tmp_path / "keys.json").write_text(text)
    with pytest.raises(SetupError, match="cannot read the keys file"):
        read_access_config(tmp_path / "keys.json")
