"""The manual's claims that a test can hold."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from inferbus_cli.settings import GatewaySettings, UpSettings, WorkerSettings
from kit.server import Server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_producers_in_the_manual_get_their_answers(tmp_path):
    with Server("up", tmp_path, f"--model-repository={ROOT / 'examples/models'}") as server:
        environment = os.environ | {
            "INFERBUS_NATS": json.loads(server.cluster_file.read_text())["producers"]["producer"]
        }
        for page in ("docs/wire-format.md",):
            program = re.search(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[1]
            run = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
            assert "60." in run.stdout, run.stderr


def test_the_page_of_settings_has_every_flag_and_no_other():
    listed = re.findall(r"^\| `--([\w-]+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE)
    settings = {name for kind in (UpSettings, GatewaySettings, WorkerSettings) for name in kind.model_fields}
    assert {flag.replace("-", "_") for flag in listed} == settings


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
