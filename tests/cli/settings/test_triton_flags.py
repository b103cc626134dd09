import argparse

import pytest

from inferbus.system.errors import SetupError
from inferbus_cli.settings import compound_flags
from inferbus_cli.settings.compound_flags import LocalCache, RedisCache
from inferbus_cli.settings.flags import add_flags, as_variables, read_settings
from inferbus_cli.settings.server import ServeSettings
from inferbus_cli.settings.triton_flags import add_triton_flags, warnings_for

REDIS = ["--cache-config=redis,host=h", "--cache-config=redis,port=1", "--cache-config=redis,password=a,b=c"]


def parsed(*arguments):
    add_flags(parser := argparse.ArgumentParser(allow_abbrev=False), ServeSettings)
    add_triton_flags(parser)
    return parser.parse_args(["--model-repository=m", *arguments])


def settings(*arguments):
    return read_settings(ServeSettings, parsed(*arguments), {})


def test_the_cache_is_local_or_in_redis_and_a_value_may_hold_any_character():
    assert settings().cache() is None
    assert settings("--cache-config", "local,size=5").cache() == LocalCache(size=5)
    assert settings("--response-cache-byte-size=5").cache() == LocalCache(size=5)
    assert settings(*REDIS).cache() == RedisCache(host="h", port=1, password="a,b=c")


def test_quantiles_are_read_without_their_errors():
    assert compound_flags.read_metrics_config(["summary_quantiles=0.5:0.05,1:0"]).summary_quantiles == (0.5, 1)


def test_a_resource_is_given_by_gpu_and_elsewhere_has_the_most_that_any_has():
    assert compound_flags.read_resources(["a:4:0", "a:2:1", "b:1"]) == {"a": 4, "a:0": 4, "a:1": 2, "b": 1}


def test_trace_levels_add_up_and_the_newer_flag_wins():
    older = "--trace-rate=1", "--trace-level=timestamps"
    newer = [f"--trace-config={entry}" for entry in ("rate=2", "level=TENSORS", "triton,log-frequency=3")]
    tracing = settings(*newer, *older).tracing()
    assert (tracing.level, tracing.rate, tracing.log_frequency) == (["TIMESTAMPS", "TENSORS"], 2, 3)


@pytest.mark.parametrize(
    "flag",
    [
        "--cache-config=local",
        "--cache-config=disk,size=1",
        "--cache-config=local,size=-1",
        "--cache-config=redis,host=h",
        "--metrics-config=summary_latency=true",
        "--metrics-config=summary_quantiles=2:0.1",
        "--trace-config=level=ALL",
        "--backend-config=default-max-batch-size=many",
        "--rate-limit-resource=a",
        "--rate-limit-resource=a:1:2:3",
        "--model-load-gpu-limit=0:80",
        "--trust-peers=everyone",
        "--http-header-forward-pattern=(",
    ],
)
def test_a_bad_value_names_its_flag(flag):
    with pytest.raises(SetupError, match=flag.partition("=")[0]):
        settings(flag)


def test_a_mistyped_password_is_not_shown():
    with pytest.raises(SetupError, match="--cache-config") as caught:
        settings("--cache-config=redis,password:sesame")
    assert "sesame" not in str(caught.value)


def test_compound_flags_reach_a_child_unchanged():
    read = settings(*REDIS, "--rate-limit-resource=a:1", "--trust-peers=2001:db8::/32", "--trace-config=triton,file=f")
    assert read_settings(ServeSettings, argparse.Namespace(), as_variables(read)) == read


def test_a_flag_without_meaning_here_is_warned_of_by_name():
    backends = "--backend-config=python,shm-default-byte-size=1", "--backend-config=default_max_batch_size=8"
    warnings = warnings_for(parsed("--http-thread-count", "8", "--allow-sagemaker=false", *backends))
    assert [warning.partition(" has no effect")[0] for warning in warnings] == [
        "--http-thread-count",
        "--backend-config 'python,shm-default-byte-size'",
    ]


@pytest.mark.parametrize("flag", ["--allow-sagemaker", "--allow-vertex-ai=1", "--model-namespacing=on"])
def test_a_flag_that_would_change_who_gets_in_or_what_is_answered_is_refused(flag):
    with pytest.raises(SetupError, match=f"{flag.partition('=')[0]} is not supported"):
        list(warnings_for(parsed(flag)))


@pytest.mark.parametrize(
    ("loose", "exact"),
    [
        ("--log-verbose=true", "--log-verbose=1"),
        ("--log-verbose=False", "--log-verbose=0"),
        ("--model-control-mode=EXPLICIT", "--model-control-mode=explicit"),
        ("--rate-limit=Execution_Count", "--rate-limit=execution_count"),
        ("--model-repo=n", "--model-repository=n"),
    ],
)
def test_tritons_looser_spellings_mean_the_same(loose, exact):
    assert settings(loose) == settings(exact)
