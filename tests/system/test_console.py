"""The console, in real Chromium. `visit` fails a test if the page throws, or reaches for anything but its server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from playwright.sync_api import expect

import inferbus_gateway
from kit.browser import chromium, visit
from kit.keys import add_key, bearer
from kit.processes import inferbus
from kit.repository import BATCHED, DECOUPLED, add_ensemble, add_model, add_python, parameter, step, tensor
from kit.server import json_request, serving

MARKUP = "<img src=x onerror=alert(1)>"
ODD_NAME = f"{MARKUP} #?%41"
DYNAMIC = f"{BATCHED}dynamic_batching {{}}\n"


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """A cluster without keys."""
    models = tmp_path_factory.mktemp("console") / "models"
    add_python(models, "quick", config=DYNAMIC, versions=(1, 2))
    add_python(models, "slow", "plodder", DYNAMIC)
    add_python(models, "stream", "streamer", BATCHED + DECOUPLED)
    add_ensemble(models, "pipeline", step("quick", {"X": "X"}, {"Y": "M"}), step("slow", {"X": "M"}, {"Y": "Y"}))
    ports = [("text", "BYTES"), ("id", "INT64")]
    config = "".join(tensor("input", name, kind) + tensor("output", f"{name}_out", kind) for name, kind in ports)
    add_python(models, ODD_NAME, "mirror", config + parameter("note", MARKUP))
    add_model(models, "broken", f'backend: "python"\n{BATCHED}', {"model.py": f"raise ValueError({MARKUP!r})"})
    for index in range(200):
        add_python(models, f"cold-{index}", config=BATCHED + parameter("inferbus.load", "on_demand"))
    with serving("up", models, "--exit-on-error=false", f"--data-dir={models.parent / 'data'}") as running:
        yield running


def opened(browser, server, place="", **options):
    return visit(browser, f"http://{server.http}/ui{place}", **options)


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def send(page, *values):
    for box, value in zip(page.locator("textarea").all(), values, strict=False):
        box.fill(value)
    page.get_by_role("button", name="Send").click()
    return page.locator(".answer")


def test_it_shows_which_step_holds_up_an_ensemble_and_why_as_does_status(browser, server):
    with ThreadPoolExecutor(16) as callers:
        requests = [json_request(*range(length)) for length in range(1, 49)]
        assert {each.status for each in callers.map(server.post, ["/v2/models/pipeline/infer"] * 48, requests)} == {200}
    with opened(browser, server, "#/models/pipeline") as page:
        expect(region(page, "Findings")).to_contain_text(re.compile(r"queue of step 'slow'.*shapes differ"))
        printed = inferbus("status", "--url", server.http).stdout
        assert "warning: model slow, version 1: batches never form: shapes differ" in printed
        quick, slow = page.locator(".step").all()
        assert quick.bounding_box()["x"] < slow.bounding_box()["x"] and page.locator(".graph path").count() == 3
        assert float(re.search(r"runs\s+([\d.]+) ms", slow.inner_text())[1]) >= 30
        page.locator(".step.slowest").get_by_role("link", name="slow").click()
        expect(region(page, "Findings")).to_contain_text("48 requests ran in 48 batches")
        expect(region(page, "Batch sizes").get_by_title("1 row: 48 of 48 batches")).to_be_visible()


def test_the_queue_is_live_and_updates_leave_the_filter_alone(browser, server, threads, gate):
    with opened(browser, server) as page:
        rows = region(page, "Models").locator("tbody tr")
        expect(rows).to_have_count(206)
        page.keyboard.type("/COLD-19")
        expect(rows).to_have_count(11)
        page.get_by_role("searchbox").fill("python ready")
        page.get_by_role("button", name="In queue").click()
        held = json_request(1, parameters=gate.parameters)
        threads.submit(server.post, "/v2/models/quick/infer", held)
        gate.wait_until("entered")
        for _ in range(3):
            threads.submit(server.post, "/v2/models/pipeline/infer", held)
        depth = rows.filter(has_text="quick").locator("td").nth(6)
        expect(depth).to_have_text(re.compile("^[34]$"))  # 4 if the steps went through NATS
        expect(rows.first).to_contain_text("quick")
        expect(page.get_by_role("button", name="In queue")).to_be_focused()
        expect(rows).to_have_count(4)


def test_users_text_stays_text_and_large_numbers_keep_their_digits(browser, server):
    with opened(browser, server) as page:
        expect(region(page, "Findings")).to_contain_text(MARKUP)
        region(page, "Models").get_by_role("link", name=ODD_NAME).click()
        expect(page.locator("details.card")).to_contain_text(MARKUP)
        expect(page.locator("h1")).to_contain_text(ODD_NAME)
        answer = send(page, MARKUP, f"{2**63 - 1}, 2")
        expect(answer.locator("pre")).to_have_text([f'"{MARKUP}"', f"{2**63 - 1}, 2"])
        tricky = ['","data":[1,2]', "a,b]\\"]
        expect(send(page, json.dumps(tricky), "1").locator("pre")).to_have_text([json.dumps(tricky)[1:-1], "1"])
        for misfit in ("1.5", str(2**63)):
            expect(send(page, "a", misfit).get_by_role("alert")).to_contain_text(f"holds {misfit}")
        assert page.locator("main img").count() == 0


def test_the_form_sends_requests_and_streams_and_shows_what_is_wrong(browser, server):
    with opened(browser, server, "#/models/slow") as page:
        expect(region(page, "Try it")).to_be_visible()
        page.locator("textarea").first.press_sequentially("[[1, 2], [3, 4]]")
        page.keyboard.press("Control+Enter")
        expect(page.locator(".answer")).to_contain_text("Y FP32 [2, 2]1.0, 2.0, 3.0, 4.0")
        expect(send(page, "")).to_contain_text("Y FP32 [1, 1]0")
        for uneven in ("[[1,2],[3],[4,5,6]]", "[1,[2]]", "[[[1],[2]],[[3,4],[]]]"):
            expect(send(page, uneven)).to_contain_text("X has lists of unequal length")
            expect(send(page, "-0.0")).to_contain_text("Y FP32 [1, 1]-0.0")
        expect(send(page, "one")).to_contain_text("X is not a list of values")
        expect(send(page, json.dumps([[1]] * 9)).get_by_role("alert")).to_contain_text("batch")
    with opened(browser, server, "/#/models/stream") as page:
        expect(region(page, "Try it")).to_be_visible()
        expect(send(page, "5", '{"count": 3}')).to_contain_text(re.compile(r'3 responses in.*"Y":7', re.DOTALL))


def test_it_shows_workers_rollouts_and_jobs(browser, server):
    trial = {"action": "start", "version": 1, "trial": {"percent": 25, "parameter": MARKUP}}
    assert server.post("/v2/repository/models/quick/rollout", trial).status == 200
    assert server.post("/v2/models/slow/jobs", {"rows": [[1], [2], ["x"]], "key": MARKUP}).status == 200
    with opened(browser, server, "#/workers", color_scheme="dark") as page:
        expect(region(page, "Workers")).to_contain_text(server.get("/v2/fleet").json["workers"][0]["id"])
        page.get_by_role("link", name="Rollouts").click()
        expect(region(page, "Rollout")).to_contain_text(f"25% of the requests, chosen by the parameter {MARKUP}")
        page.get_by_role("link", name="Jobs").click()
        expect(region(page, "Jobs").locator("td")).to_contain_text([MARKUP, "slow", "done", "3 of 3", "1"])


def test_it_works_behind_a_proxy_that_adds_a_prefix(browser, server):
    def proxy(route):
        if "/prefix/" in route.request.url:
            route.continue_(url=route.request.url.replace("/prefix/", "/"))
        else:
            route.abort()

    with opened(browser, server, "/icon.svg") as page:
        page.route("**", proxy)
        page.goto(f"http://{server.http}/prefix/ui#/models/slow")
        expect(region(page, "Try it")).to_be_visible()
        expect(send(page, "7")).to_contain_text("[1, 1]7")
        assert "/prefix/v2/models/slow/infer" in region(page, "Try it").text_content()


def test_its_files_come_with_a_strict_policy_and_no_other_file_does(server):
    for path in (Path(inferbus_gateway.__file__).parent / "console").glob("*.*"):
        answer = server.get(f"/ui/{path.name}")
        policy = answer.headers["Content-Security-Policy"]
        assert answer.body == path.read_bytes() and "default-src 'none'" in policy and "unsafe" not in policy
    assert {server.get(f"/ui/{name}").status for name in ("..%2Ffiles.py", "../files.py", "none.js")} == {404}


def test_it_asks_for_a_key_shows_only_what_that_may_see_and_says_when_the_gateway_has_gone(browser, repository):
    add_python(repository, "mine")
    add_python(repository, "theirs")
    keys = repository.parent / "keys.json"
    reader, admin = add_key(keys, "reader", "read", ["mine"]), add_key(keys, "admin", "admin")
    with serving("serve", repository, f"--keys-file={keys}") as server, opened(browser, server) as page:

        def log_in(secret):
            page.get_by_label("API key").fill(secret)
            page.keyboard.press("Enter")

        for _ in range(20):
            assert server.post("/v2/models/theirs/infer", json_request(1), bearer(admin)).status == 200
        log_in("wrong")
        expect(page.get_by_role("alert")).to_contain_text("not known")
        log_in(admin)
        expect(region(page, "Findings")).to_contain_text("theirs: batches never form: it has no dynamic_batching")
        page.get_by_role("button", name="Forget key").click()
        assert page.evaluate("sessionStorage.length + localStorage.length") == 0
        log_in(reader)
        expect(region(page, "Models").get_by_role("link")).to_have_text(["mine"])
        assert b"theirs" not in server.send("GET", "/v2/activity", None, bearer(reader)).body
        page.get_by_role("link", name="mine").click()
        expect(send(page)).to_contain_text("needs the role infer")
        assert reader not in page.content() + page.url
        server.stop()
        expect(page.locator("#trouble")).to_contain_text("does not answer")
