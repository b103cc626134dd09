"""What the response cache of an ensemble or a BLS model knows of the models that it runs."""

from inferbus.registry.catalog import Catalog
from inferbus.registry.records import ModelRecord, State, VersionRecord, WorkerRecord
from inferbus_workers.repository.callees import identity_of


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
