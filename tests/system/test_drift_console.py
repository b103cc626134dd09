"""Drift in the console, in real Chromium."""

import re

from playwright.sync_api import expect

from kit.browser import chromium, visit
from kit.repository import BATCHED, add_python, watched
from kit.server import json_request, serving

SHADOW = {"action": "start", "version": 2, "stable": 1, "trial": {"percent": 100, "shadow": True, "max_slowdown": 0}}


def test_it_shows_which_tensor_has_drifted_and_how_a_shadow_disagrees(repository):
    add_python(repository, "model", config=BATCHED + watched(20), versions=(1, 2))
    with serving("serve", repository) as server, chromium() as browser:
        assert server.post("/v2/repository/models/model/rollout", SHADOW).status == 200
        with visit(browser, f"http://{server.http}/ui#/models/model") as page:
            drift, rollout = (page.get_by_role("region", name=name, exact=True) for name in ("Drift", "Rollout"))
            expect(drift).to_contain_text("learnt from the first traffic")
            for x in [1] * 20 + [50] * 20:
                assert server.post("/v2/models/model/infer", json_request(x)).status == 200
            expect(drift).to_contain_text(re.compile(r"last 20 samples.*drifted"))
            cells = drift.get_by_role("row", name="X input").get_by_role("cell")
            expect(cells).to_have_text(["X input", re.compile(r"0\.\d\d"), "", "mean", "1", "50"])
            expect(rollout).to_contain_text("100% differed from the live one")
