import asyncio
from pathlib import Path

import pytest

from inferbus_loadtest.tune.report import report_html
from inferbus_loadtest.tune.result import Edit, Result
from kit.browser import chromium, visit
from kit.surface import Surface, batching_model

MARKUP = """</title></pre><b id="mine">"bold" & 'é'</b>"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    """Written before the browser takes the thread's event loop."""
    folder = tmp_path_factory.mktemp("reports")
    surfaces = {
        "better": Surface({MARKUP: batching_model(20, 0.5, 0.3)}, noise=0.02),
        "broken": Surface({"m": batching_model(20, 0.5, 0.3)}, problem=lambda settings: MARKUP),
    }
    results = {}
    for name, surface in surfaces.items():
        edits = {MARKUP: Edit(Path(MARKUP), f"# {MARKUP}\ncount: 1\n", f"# {MARKUP}\ncount: 4\n")}
        outcome = asyncio.run(surface.search())
        results[name] = Result(MARKUP, surface.space, outcome, edits if name == "better" else {}, 280, [MARKUP])
        (folder / f"{name}.html").write_text(report_html(results[name]), "utf-8")
    return {name: ((folder / f"{name}.html").as_uri(), result) for name, result in results.items()}


@pytest.fixture(scope="module")
def browser(pages):
    with chromium() as browser:
        yield browser


def test_the_report_draws_every_run_under_its_frontier_and_shows_names_as_text(browser, pages):
    url, result = pages["better"]
    with visit(browser, url) as page:
        assert (page.title(), page.locator("#mine").count()) == (f"Tuning {MARKUP}", 0)
        assert page.inner_text("#verdict") == result.verdict
        assert page.locator("#trials tbody tr").count() == len(result.outcome.trials)
        assert (page.inner_text("del"), page.inner_text("ins")) == ("-count: 1", "+count: 4")
        assert MARKUP in page.locator("circle.tuned title").first.text_content()

        dots = page.locator("circle").evaluate_all("all => all.map(c => [c.cx.baseVal.value, c.cy.baseVal.value])")
        corners = page.locator(".frontier").evaluate("line => [...line.points].map(p => [p.x, p.y])")
        assert len(dots) == sum(len(trial.runs) for trial in result.outcome.trials)
        assert all(0 < x < 920 and 0 < y < 420 for x, y in dots)
        assert all(any(left <= x + 0.2 and top <= y + 0.2 for left, top in corners) for x, y in dots)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_search_in_which_nothing_ran_still_has_a_report(browser, pages):
    with visit(browser, pages["broken"][0]) as page:
        assert page.inner_text("#verdict") == f"Nothing beats the current config, though {MARKUP}."
        assert (page.locator("#mine").count(), page.locator("svg").count()) == (0, 0)
