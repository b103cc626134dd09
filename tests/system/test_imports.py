"""What each kind of process does without, since every module costs it memory and time at start."""

import subprocess
import sys

import pytest

SERVER = """
from inferbus_cli import main
from inferbus_cli.launch import lifecycle
from inferbus_cli.settings import server as settings

async def load(_stopping):
    import inferbus_cli.{}

lifecycle.run_until_signalled(load, settings.Common())
"""
INSTANCE = "import inferbus_workers.instance.main, inferbus_workers.backends.python"
UNUSED = {"aiohttp", "grpc", "opentelemetry", "prometheus_client", "inferbus_gateway.multiprocess"}


def run(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        (SERVER.format("commands.serve"), UNUSED | {"nats", "redis"}),
        (SERVER.format("launch.gateway_process"), UNUSED | {"inferbus_workers"}),
        (SERVER.format("launch.gateway_group"), {"nats", "numpy", "redis"}),
        (SERVER.format("commands.up"), {"inferbus_gateway", "nats", "numpy", "redis"}),
        (INSTANCE, {"difflib", "importlib.metadata"}),
    ],
    ids=["serve", "gateway", "coordinator", "up", "instance"],
)
def test_a_process_loads_only_what_it_uses(code, unused):
    loaded = run(f"{code}\nimport sys; print(*(name for name, module in sys.modules.items() if module))")
    assert unused & set(loaded.split()) == set()


def test_the_stock_client_can_follow_our_messages_into_a_process():
    code = "from inferbus.protocol import protos; import tritonclient.grpc as client"
    code += "; client.InferInput('X', [1], 'FP32')"
    assert run(f"{code}; print(client.service_pb2 is protos.service_pb2)") == "True\n"
