"""TLS on HTTP, mutual TLS on gRPC and the reverse, with JWTs from a provider on loopback."""

import contextlib
import functools
import http.server
import json
import shutil
import socket
import ssl
import threading
from contextlib import closing
from http.client import HTTPSConnection

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
import trustme
from geventhttpclient.response import HTTPParseError
from tritonclient.utils import InferenceServerException

from inferbus.system.errors import SetupError
from inferbus_gateway.tls import Tls, TlsFiles
from kit.keys import bearer
from kit.processes import inferbus
from kit.repository import add_python
from kit.server import as_inputs, json_request, serving
from kit.tokens import ISSUER, PUBLIC, token


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, signer in (("server", authority), ("client", authority), ("stranger", trustme.CA())):
        issued = signer.issue_cert("127.0.0.1")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "jwks.json").write_text(json.dumps({"keys": list(PUBLIC.values())}))
    add_python(folder / "models", "echo")
    return folder


@pytest.fixture(scope="module")
def key_set_url(files):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=files)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{provider.server_port}/jwks.json"
        provider.shutdown()


@pytest.fixture(scope="module", params=["http", "grpc"])
def server(request, files, key_set_url):
    flags = [f"--jwt-key-set={key_set_url}", f"--jwt-issuer={ISSUER}", "--jwt-audience=bus", "--exit-timeout-secs=600"]
    for each in ("http", "grpc"):
        flags += [f"--{each}-server-cert={files}/server.pem", f"--{each}-server-key={files}/server.key"]
        flags += [f"--{each}-root-cert={files}/ca.pem", f"--{each}-use-ssl{'-mutual' * (each == request.param)}=1"]
    with serving("serve", files / "models", *flags) as running:
        running.mutual = request.param
        yield running
        with closing(HTTPSConnection(running.http, context=client_context(files, "client"))) as idle:
            idle.connect()
            assert running.stop() == 0  # though this client never answers TLS's goodbye
    assert "Traceback" not in running.log


def client_context(files, who):
    context = ssl.create_default_context(cafile=files / "ca.pem")
    if who:
        context.load_cert_chain(files / f"{who}.pem", files / f"{who}.key")
    return context


def echo(server, files, protocol, who, values=2):
    if protocol == "grpc":
        own = {"private_key": f"{files}/{who}.key", "certificate_chain": f"{files}/{who}.pem"} if who else {}
        client = tritonclient.grpc.InferenceServerClient(
            server.grpc, ssl=True, root_certificates=f"{files}/ca.pem", **own
        )
    else:
        options = {"ca_certs": f"{files}/ca.pem"} | (
            {"keyfile": f"{files}/{who}.key", "certfile": f"{files}/{who}.pem"} if who else {}
        )
        client = tritonclient.http.InferenceServerClient(server.http, ssl=True, ssl_options=options)
    x = np.arange(values, dtype=np.float32)[None]
    with client:
        return np.array_equal(
            client.infer("echo", as_inputs({"X": x}, protocol), headers=bearer(token())).as_numpy("Y"), x
        )


def test_the_stock_client_sends_small_and_large_tensors(server, files, protocol):
    assert all(echo(server, files, protocol, "client", values) for values in (2, 3_000_000))


@pytest.mark.parametrize("who", [None, "stranger"])
def test_only_mutual_tls_asks_who_the_client_is(server, files, protocol, who):
    if protocol == server.mutual:
        with pytest.raises((InferenceServerException, OSError, HTTPParseError)):
            echo(server, files, protocol, who)
    else:
        assert echo(server, files, protocol, who)


def test_plain_text_gets_no_answer_and_a_bad_request_within_tls_gets_one(server, files):
    host, port = server.http.split(":")
    with socket.create_connection((host, int(port))) as plain:
        plain.sendall(b"GET /v2/health/live HTTP/1.1\r\n\r\n")
        with contextlib.suppress(ConnectionError):
            assert b"HTTP" not in plain.recv(100)
    with closing(HTTPSConnection(server.http, context=client_context(files, "client"))) as connection:
        connection.request("POST", "/v2/models/echo/infer", bytes(2**22))
        assert connection.getresponse().status == 401


def test_a_large_last_answer_is_sent_whole_before_the_connection_closes(server, files):
    body = json.dumps(json_request(1, parameters={"do": "swell", "binary_data_output": True}))
    with closing(HTTPSConnection(server.http, context=client_context(files, "client"))) as connection:
        connection.request("POST", "/v2/models/echo/infer", body, bearer(token()) | {"Connection": "close"})
        assert len(connection.getresponse().read()) > 2**25


def test_inferbus_infer_takes_a_token_and_tls_files(server, files):
    flags = [f"--url={server.http}", f"--ca-file={files}/ca.pem", f"--cert-file={files}/client.pem"]
    done = inferbus("infer", "echo", "X=1,2", *flags, f"--key-file={files}/client.key", INFERBUS_API_KEY=token("ES256"))
    assert done.stdout == '{"Y": [[1.0, 2.0]]}\n', done.stderr


def handshake(server_context, client_context):
    """Gives the certificate that the server showed."""
    ends = socket.socketpair()
    with server_context.wrap_socket(ends[0], server_side=True, do_handshake_on_connect=False) as accepted:
        (accepting := threading.Thread(target=accepted.do_handshake)).start()
        with client_context.wrap_socket(ends[1], server_hostname="127.0.0.1") as connected:
            accepting.join()
            return connected.getpeercert(binary_form=True)


def test_renewed_files_are_used_once_both_are_in_place(files, tmp_path):
    for kind in ("pem", "key"):
        shutil.copy(files / f"server.{kind}", tmp_path / kind)
    tls, shown = Tls("http", TlsFiles(f"{tmp_path}/pem", f"{tmp_path}/key", "")), []
    for kind in ("pem", "key"):
        shutil.copy(files / f"client.{kind}", tmp_path / "draft").replace(tmp_path / kind)
        tls.renew()
        shown.append(handshake(tls.context, client_context(files, None)))
    assert shown == [ssl.PEM_cert_to_DER_cert((files / f"{name}.pem").read_text()) for name in ("server", "client")]


@pytest.mark.parametrize(
    ("names", "words"),
    [
        (("server.pem", "client.key", "ca.pem"), "not the certificate's"),
        (("jwks.json", "server.key", "ca.pem"), "expected PEM"),
        (("server.pem", "server.key", "absent"), "--grpc-root-cert .*absent: No such file"),
    ],
)
def test_files_that_cannot_be_used_are_named(files, names, words):
    with pytest.raises(SetupError, match=words):
        Tls("grpc", TlsFiles(*(str(files / name) for name in names)))
