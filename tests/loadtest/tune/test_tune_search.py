import math

import pytest

from inferbus.system.errors import SetupError
from inferbus_loadtest.tune.result import Result
from inferbus_loadtest.tune.space import space_for
from inferbus_loadtest.tune.trials import Trial, climb
from kit.surface import Surface, batching_model, run_of, served

MODELS = {
    "pays to batch": batching_model(20, 0.5, 0.3),
    "pays to add instances": batching_model(0.5, 10, 0.5),
    "needs its threads": batching_model(30, 60, 0.95),
    "light": batching_model(2, 0.2, 0.8),
}


def flat(callers, **_):
    return 10 * callers


@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("model", MODELS)
async def test_the_search_comes_within_a_tenth_of_an_exhaustive_grid(model, noise):
    surface = Surface({"m": MODELS[model]}, noise=noise)
    outcome = await surface.search()
    assert surface.now <= 300
    grid = surface.space.grid()
    assert len(outcome.trials) < len(grid) / 5
    best = max([await surface.true_score(point) for point in grid])
    assert await surface.true_score(outcome.best.point) >= 0.9 * best


async def test_two_settings_that_pay_only_together_are_found():
    def model(callers, batch_size, queue_delay_us, **_):
        return callers * (5 if batch_size > 1 and queue_delay_us else 10)

    outcome = await Surface({"m": model}).search()
    assert outcome.best.score == pytest.approx(2 * outcome.original.score)


async def test_noise_is_seldom_taken_for_a_gain():
    outcomes = [await Surface({"m": flat}, noise=0.02, seed=seed).search() for seed in range(40)]
    assert sum(outcome.best.point != outcome.original.point for outcome in outcomes) <= 2


async def test_it_says_so_when_nothing_beats_the_current_config():
    surface = Surface({"m": flat})
    outcome = await surface.search(3000)
    assert (outcome.best, outcome.ran_out, outcome.rounds) == (outcome.original, False, 3)
    assert surface.now < 1000
    assert Result("m", surface.space, outcome, {}, 1).verdict.startswith("Nothing beats the current config")


async def test_it_says_so_when_one_config_s_scores_are_far_apart():
    for noise, warns in ((0, False), (0.5, True)):
        surface = Surface({"m": flat}, noise=noise)
        notes = Result("m", surface.space, await surface.search(3000), {}, 1).notes()
        assert any("unsteady" in note for note in notes) == warns


async def test_an_ensemble_spends_its_time_on_the_slow_step():
    surface = Surface({"front": batching_model(0.01, 0.001, 0), "m": MODELS["pays to add instances"]})
    outcome = await surface.search()
    assert {model for trial in outcome.trials for model in surface.space.changes(trial.point)} == {"m"}
    assert outcome.best.score > 2 * outcome.original.score


async def test_a_config_that_is_over_its_memory_or_does_not_load_never_wins():
    surface = Surface({"m": MODELS["pays to add instances"]}, problem=lambda given: "no" * (given["instances"] > 2))
    outcome = await surface.search()
    assert surface.settings(outcome.best.point)["instances"] == 2
    assert any(trial.problem for trial in outcome.trials)


async def test_a_current_config_that_cannot_be_used_gives_way_to_one_that_can():
    surface = Surface({"m": flat}, config=served(4), problem=lambda given: "no" * (given["instances"] > 1))
    assert surface.settings((await surface.search()).best.point)["instances"] == 1


async def test_where_no_config_meets_the_limit_the_quickest_wins():
    surface = Surface({"m": MODELS["needs its threads"]}, limit_ms=1, config=served(8))
    outcome = await surface.search()
    assert 0 > outcome.best.score > outcome.original.score / 3
    assert Result("m", surface.space, outcome, {"m": None}, 1).verdict.startswith("No config meets the limit")


async def test_a_short_budget_ends_the_search_early_and_says_so():
    surface = Surface({"m": MODELS["pays to batch"]})
    outcome = await surface.search(80)
    assert surface.now <= 80
    assert outcome.ran_out
    assert "--time-budget" in next(Result("m", surface.space, outcome, {}, 1).notes())
    with pytest.raises(SetupError, match="raise --time-budget"):
        await surface.search(0)


@pytest.mark.parametrize(
    ("start", "limit_ms", "tried"),
    [(1, 50, [1, 2, 4, 6, 8]), (16, 50, [4, 6, 8, 16]), (4, 5, [1, 2, 4]), (8, math.inf, [8, 16, 32, 64])],
)
async def test_callers_are_doubled_or_halved_up_to_the_limit_or_a_plateau(start, limit_ms, tried):
    async def run_at(callers):
        return run_of(callers, 100 * min(callers, 16), 10 * callers)

    assert [run.concurrency for run in await climb(run_at, start, limit_ms)] == tried


def test_the_score_is_read_between_the_runs_around_the_limit_unless_requests_failed():
    below = run_of(1, 100, 40)
    assert Trial((), 50, [below, run_of(2, 200, 80)]).score == 125
    assert Trial((), 50, [below, run_of(2, 200, 45, failed=1)]).score == 100
    assert Trial((), math.inf, [below, run_of(2, 200, 45, failed=1)]).score == 100
    assert Trial((), 30, [below]).score == -40


@pytest.mark.parametrize(
    ("config", "names"),
    [
        (served(), ["instances", "batch_size", "queue_delay_us", "threads"]),
        (served(max_batch_size=0, backend="python"), ["instances"]),
        (served(sequence_batching={}), ["instances", "threads"]),
        (served(max_batch_size=0) | {"instance_group": [{"kind": "KIND_GPU", "count": n} for n in (1, 2)]}, []),
    ],
)
def test_a_model_has_only_the_settings_that_apply_to_it(config, names):
    assert [knob.name for knob in space_for({"m": config}, 8, 100, {}).knobs] == names
