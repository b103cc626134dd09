import json
import logging
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferbus.protocol.tensors import Tensor
from inferbus.system import credentials, logs
from inferbus.system.redaction import redacted


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(credentials, "_known", set())


@pytest.mark.parametrize(
    "text",
    [
        "redis://:sesame@host:6379/0",
        "nats://a:1,nats://user:se@sesame@b:2",
        "nats://sesame@host",
        "https://user:se/sesame@index/simple",
        "Authorization: Basic sesame==",
        "{b'authorization': b'Bearer sesame'}",
        "got bearer sesame.0123456789",
        "eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJ4In0.sesame",
        "redis,password=sesame",
        '{"api_key": "sesame"}',
        "https://bucket/key?X-Amz-Signature=sesame&a=1",
    ],
)
def test_credentials_are_hidden(text):
    assert "sesame" not in redacted(text) and "***" in redacted(text)


@pytest.mark.parametrize(
    "text",
    ["expected a bearer token", "http://host:8000/models/a@b", "cannot read the password file: it is empty", "key 'x'"],
)
def test_other_text_is_left_alone(text):
    assert redacted(text) == text


def test_the_servers_own_passwords_are_hidden_anywhere_but_its_paths_are_not():
    credentials.remember_settings({"redis": "redis://:open%2Fsesame-01@h", "grpc_server_key": "certs/server.key"})
    credentials.remember_variables({"AWS_SECRET_ACCESS_KEY": "sesame-sesame", "INFERBUS_METRICS_REQUIRE_KEY": "false"})
    assert redacted("open/sesame-01 sesame-sesame certs/server.key") == "*** *** certs/server.key"
    assert "false" not in credentials.known()


@pytest.mark.timeout(30)
@pytest.mark.parametrize("piece", ["://", "://a:", "eyJ", "eyJaaaaaaaaa.", "bearer ", "password", "a"])
def test_a_long_hostile_text_does_not_stall_the_log(piece):
    assert redacted(piece * (2**18 // len(piece)))


@pytest.mark.parametrize("form", ["default", "ISO8601", "json"])
@given(text=st.text(st.sampled_from('\n\r\x0b\x85\u2028\x1b\x00\ud800 E"') | st.characters()))
def test_any_text_makes_one_record(form, text):
    before, logs.current = logs.current, logs.LogSettings(log_format=form)
    try:
        written = logs._Formatter().format(logging.LogRecord("x", logging.INFO, "f.py", 1, "%s", (text,), None))
    finally:
        logs.current = before
    first, *others = written.encode().decode().splitlines()
    assert all(line.startswith("    ") for line in others) and not re.search("[\x00-\x08\x0b-\x1f]", written)
    if form == "json":
        assert not others and json.loads(first)["level"] == "info"


def test_a_tensor_does_not_show_its_data():
    assert repr([Tensor("X", "BYTES", (1,), b"\6\0\0\0sesame")]) == "[Tensor('X', 'BYTES', (1,))]"
