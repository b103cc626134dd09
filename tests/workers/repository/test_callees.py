"""What the response cache of an ensemble or a BLS model knows of the models that it runs."""

from inferbus.protocol.messages import Pin
from inferbus.protocol.pins import MIXED, UNKNOWN
from inferbus.registry.catalog import Catalog
from inferbus.registry.records import ModelRecord, State, VersionRecord, WorkerRecord
from inferbus_workers.repository.callees import are_serving, identity_of


def identity(*fingerprints):
    """Of a step, whose own step has these files on each worker."""

    def model(**fields):
        return ModelRecord(pulling=True, default=1, versions={1: VersionRecord(state=State.READY, **fields)})

    models = [
        {"step": model(fingerprint="same", callees=("inner", "step")), "inner": model(fingerprint=each, token=str(n))}
        for n, each in enumerate(fingerprints)
    ]
    return identity_of(["step"], Catalog([WorkerRecord(id="w", host="h", models=each) for each in models]))


def test_what_is_cached_while_any_worker_has_the_old_files_is_not_used_afterwards():
    assert len({identity("old", "old"), identity("new", "old"), identity("new", "new")}) == 3


def test_another_worker_with_the_same_files_keeps_the_cache():
    assert identity("old") == identity("old", "old")


def test_an_answer_lasts_only_while_every_worker_would_answer_its_calls_as_they_were():
    def fleet(*defaults):
        versions = {n: VersionRecord(state=State.READY, fingerprint=f"files {n}") for n in (1, 2)}
        models = (ModelRecord(pulling=True, default=default, versions=versions) for default in defaults)
        return Catalog([WorkerRecord(id="w", host="h", models={"m": each}) for each in models])

    second = Pin(2, "files 2")
    assert are_serving({"m": second}, fleet(2, 2)) and are_serving({"m/2": second}, fleet(1))
    assert not any(are_serving({"m": second}, each) for each in (fleet(1), fleet(2, 1), fleet()))
    assert not any(are_serving({"m": pin}, fleet(2)) for pin in (Pin(2, "retrained"), UNKNOWN, MIXED))
