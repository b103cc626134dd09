"""Follows a page of the manual from top to bottom, in the working directory, as its reader would."""

import json
import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from inferbus_cli.launch.local_brokers import find_program
from kit.manual import blocks_of
from kit.processes import INFERBUS, Process, free_port
from kit.server import Server

# All else is run. test_manual.py checks these as far as it can.
BLOCKS_NOT_RUN = {
    "needs Docker or Kubernetes": r"\b(docker|kubectl|helm) ",
    "needs the tunnel from compose": r"127\.0\.0\.1:14222",
    "needs a GPU": r"self\.device|scripts/test-gpu",
}
COMMANDS_NOT_RUN = {
    "installs packages": r"^(make |python3 -m venv |\. \.venv/|pip install )",
    "needs a GPU": r"--tensorrt|--gpus all",
    "takes minutes": r"^inferbus (bench|chaos|tune) ",
}

_SHELL_SETUP = f"""set -aeo pipefail
inferbus() {{ {shlex.join(INFERBUS)} "$@"; }}
python() {{ {shlex.quote(sys.executable)} "$@"; }}
pytest() {{ python -m pytest "$@"; }}
curl() {{ command curl --fail-with-body --silent --show-error --noproxy '*' "$@"; }}
"""


def blocks_to_follow(page):
    return [
        block
        for block in blocks_of(page)
        if (block.file or block.language == "python" or any(_is_run(step.command) for step in block.steps))
        and not any(re.search(pattern, block.text) for pattern in BLOCKS_NOT_RUN.values())
    ]


def _is_run(command):
    return not any(re.search(pattern, command) for pattern in COMMANDS_NOT_RUN.values())


class Reader(ExitStack):
    """Its servers are on free ports, which it types in place of the usual ones."""

    def __init__(self):
        super().__init__()
        self.server, self.printed = None, ""
        self.nats_port, self.redis_port = free_port(), free_port()
        self.fills_in = {}  # what it types in place of the page's words
        self.variables = {f"XDG_{kind.upper()}_HOME": str(Path(kind).absolute()) for kind in ("cache", "state")}
        self._call_at(*[f"127.0.0.1:{free_port()}"] * 3)

    def follow(self, page):
        for block in blocks_to_follow(page):
            print(f"--- {block.place}")
            if block.file:
                Path(block.file).parent.mkdir(parents=True, exist_ok=True)
                Path(block.file).write_text(block.text)
            elif block.language == "python":
                self._run(sys.executable, self._filled_in(block.text))
            for command, shown_output in block.steps:
                if _is_run(command):
                    self.type(command, shown_output)

    def type(self, command, shown_output=""):
        """Give what it prints. It must succeed, or else print what is shown. A server is left running."""
        print("$", command := self._filled_in(command))
        match shlex.split(command, comments=True):
            case ["inferbus", "serve" | "up" | "gateway" as kind, *flags]:
                self._start_server(kind, flags)
            case ["inferbus", "worker", *flags]:
                self._start([*INFERBUS, "worker", *flags], "the worker is ready")
            case ["nats-server", *flags]:
                listening = ["--addr", "127.0.0.1", "--port", self.nats_port]
                self._start([find_program("nats-server"), *flags, *listening], "Server is ready")
            case ["redis-server", *flags]:
                listening = ["--bind", "127.0.0.1", "--port", self.redis_port]
                self._start([find_program("redis-server"), *flags, *listening], "Ready to accept")
            case _:
                return self._in_shell(command, shown_output)
        return ""

    def _filled_in(self, text):
        for words, typed in (self.fills_in | self._addresses).items():
            text = text.replace(words, str(typed))
        hosts = re.findall(r"://(?:[^/\s]*@)?([^/:\s]+)", text) + re.findall(r"(localhost|127\.0\.0\.1:800\d)\b", text)
        assert set(hosts) <= {"127.0.0.1"}, f"fill in an address of the test's own: {text}"
        return text

    def _call_at(self, *addresses):
        self._addresses = {f"localhost:{8000 + index}": address for index, address in enumerate(addresses)}
        self.variables["INFERBUS_URL"] = addresses[0]

    def _start_server(self, kind, flags):
        if self.server:
            assert self.server.stop() == 0, self.server.log
        self.server = self.enter_context(Server(kind, Path.cwd(), *flags, **self.variables))
        self._call_at(self.server.http, self.server.grpc, self.server.metrics)
        if kind == "up":
            self.variables |= {"INFERBUS_CLUSTER_FILE": str(self.server.cluster_file), "INFERBUS_URL": ""}
            self.cluster = json.loads(self.server.cluster_file.read_text())
            self._addresses |= {f"--{broker} URL": f"--{broker} {self.cluster[broker]}" for broker in ("nats", "redis")}

    def _start(self, command, ready):
        log = Path(f"{len(list(Path().glob('*.log')))}.log")
        self.enter_context(Process(command, log, **self.variables)).wait_for_log(ready)

    def _in_shell(self, command, shown_output):
        left = Path(".variables").absolute()
        printed = self._run("bash", f"{_SHELL_SETUP}{command}\nenv -0 > {shlex.quote(str(left))}", shown_output)
        if not shown_output:
            self.variables |= dict(pair.split("=", 1) for pair in left.read_text().split("\0")[:-1])
        return printed

    def _run(self, interpreter, program, shown_output=""):
        environment = os.environ | self.variables
        run = subprocess.run([interpreter, "-c", program], env=environment, capture_output=True, text=True, timeout=170)
        if shown_output:
            assert run.stdout.rstrip() == shown_output.rstrip(), run.stderr
        else:
            assert run.returncode == 0, run.stdout + run.stderr
        self.printed += run.stdout
        return run.stdout
