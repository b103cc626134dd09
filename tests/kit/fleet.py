import itertools
import json
import socket
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from io import StringIO
from types import SimpleNamespace

from inferbus_cli.main import main
from kit.processes import INFERBUS, Nats, Process, Redis
from kit.server import Server, floats, json_request


class Fleet:
    """Brokers, and the commands that join them. Each worker has a model cache of its own."""

    def __init__(self, folder, host="127.0.0.1"):
        self.folder, self._host, self._numbers = folder, host, itertools.count()

    def __enter__(self):
        with ExitStack() as stack:
            self.nats = stack.enter_context(Nats(self.folder, host=self._host))
            self.redis = stack.enter_context(Redis(self.folder, host=self._host))
            self._stack = stack.pop_all()
        self.variables = {"INFERBUS_NATS": self.nats.url, "INFERBUS_REDIS": self.redis.url}
        return self

    def __exit__(self, *failure):
        self._stack.__exit__(*failure)

    def worker(self, *flags, prefix=(), **variables):
        name = self.folder / f"worker-{next(self._numbers)}"
        command = [*prefix, *INFERBUS, "worker", f"--model-cache-dir={name}", "--exit-timeout-secs=1", *flags]
        return Process(command, name.with_suffix(".log"), **self.variables, **variables)

    def gateway(self, *flags):
        self.front = Server("gateway", self.folder, "--exit-timeout-secs=1", *flags, **self.variables)
        return self.front

    def models(self, *arguments, status=0):
        """In this process, which saves starting one."""
        code, brokers = 0, [f"--nats={self.nats.url}", f"--redis={self.redis.url}"]
        with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as errors:
            try:
                main(["models", *map(str, arguments), *brokers])
            except SystemExit as ending:
                code = ending.code
        assert code == status, errors.getvalue()
        return SimpleNamespace(stdout=out.getvalue(), stderr=errors.getvalue())

    def y(self, model):
        return self.front.infer(model, {"X": floats([1])})["Y"].item()

    def status(self, model):
        return self.front.post(f"/v2/models/{model}/infer", json_request(1)).status

    def stored_bytes(self):
        """As NATS itself counts them."""
        with socket.create_connection((self._host, self.nats.port)) as nats, nats.makefile("rb") as lines:
            nats.sendall(b"CONNECT {}\r\nSUB to 1\r\nPUB $JS.API.STREAM.INFO.OBJ_inferbus_v1_models to 0\r\n\r\n")
            return json.loads(next(line for line in lines if line.startswith(b"{"))).get("state", {}).get("bytes", 0)
