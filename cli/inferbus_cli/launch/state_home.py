"""Finds a cluster's data folder among those in the user's state folder. docs/settings.md gives the rules.

A cluster is known by its repositories. Its port tells it from others that serve the same ones. When in doubt, a cluster
gets a new folder, so that two never share one, and starts closed if one that it may be replacing has had keys.
"""

import contextlib
import fcntl
import hashlib
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from inferbus.system.cluster_file import state_folder
from inferbus.system.errors import SetupError
from inferbus_cli.launch.data_dir import ALTERNATIVES, DataDir, Record, claimed
from inferbus_cli.settings.server import UpSettings
from inferbus_workers.repository.addresses import scheme_of

log = logging.getLogger(__name__)

ROLLBACKS = "rollbacks"  # the part of the state folder that all servers share; see kept_rollouts.py


@contextlib.contextmanager
def kept_state(settings: UpSettings) -> Iterator[DataDir]:
    """The cluster's folder, which no other can use meanwhile."""
    port = settings.http_port if settings.allow_http else settings.grpc_port
    wanted = Record(repositories=[names_of(each) for each in settings.model_repository], port=port)
    with contextlib.ExitStack() as claim:
        with contextlib.ExitStack() as choosing:
            home, known, folder = None, [], _given(settings)
            try:
                home = choosing.enter_context(_locked_home())
                known = _clusters_in(home)
                folder = folder or _own_folder(wanted, known, home)
            except (OSError, RuntimeError) as error:  # the second, for a user with no home
                if not folder:
                    raise SetupError(f"cannot use the state folder ({error}); {ALTERNATIVES}") from None
            data = claim.enter_context(claimed(folder))
            others = [each for each in known if each.path.resolve() != folder.resolve()]
            for abandoned in filter(_is_abandoned, others):
                shutil.rmtree(abandoned.path, ignore_errors=True)
            _take_over(data, wanted, [each for each in others if each.path.exists()])
            if (settings.keys_file or settings.jwt_key_set) and not data.has_had_keys():
                data.record.must_enable_keys = True  # or a start without the flag would be open
            data.save()
            if home and folder.resolve().parent != home.resolve():
                _link(home, folder)
        yield data


def has_rollbacks() -> bool:
    """Of any model on this machine."""
    with contextlib.suppress(OSError, RuntimeError):
        return any((state_folder() / ROLLBACKS).glob("*.json"))
    return False


def _given(settings: UpSettings) -> Path | None:
    return Path(settings.data_dir).expanduser().absolute() if settings.data_dir else None


def names_of(repository: str) -> set[str]:
    """A link that is pointed at each new release keeps its own name."""
    if scheme_of(repository):
        return {repository.rstrip("/")}
    return {os.path.abspath(repository), os.path.realpath(repository)}


@contextlib.contextmanager
def _locked_home() -> Iterator[Path]:
    """Clusters that start together choose one after the other."""
    state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
    (home := state_folder() / "clusters").mkdir(mode=0o700, exist_ok=True)
    with (home / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield home


def _clusters_in(home: Path) -> list[DataDir]:
    """The one that started last comes first."""
    for path in home.iterdir():
        if path.is_symlink() and not path.exists():
            path.unlink()
    found = [data for path in home.iterdir() if (data := DataDir(path)).record.started_at]
    return sorted(found, key=lambda data: -data.record.started_at)


def _is_abandoned(data: DataDir) -> bool:
    """Such as a cluster that served a temporary folder. What a user has stored is never removed."""
    names = [name for names in data.record.repositories for name in names]
    if not names or any(scheme_of(name) or os.path.lexists(name) for name in names):
        return False
    return not (data.path.is_symlink() or data.is_in_use() or data.holds_anything())


def _link(home: Path, folder: Path) -> None:
    """Only so that a cluster that takes the port of this --data-dir learns whether it had keys."""
    with contextlib.suppress(OSError):
        (home / f"link-{hashlib.sha256(bytes(folder.resolve())).hexdigest()[:16]}").symlink_to(folder)


def _own_folder(wanted: Record, known: list[DataDir], home: Path) -> Path:
    if data := _continued(wanted, [each for each in known if not each.path.is_symlink()]):
        return data.path
    name = os.path.basename(min(wanted.repositories[0])) if wanted.repositories else "cluster"
    return Path(tempfile.mkdtemp(prefix=f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:40]}-", dir=home))


def _continued(wanted: Record, known: list[DataDir]) -> DataDir | None:
    same = [each for each in known if _has_all(each.record, wanted) and _has_all(wanted, each.record)]
    # On its own port, a cluster may also gain repositories, or lose some.
    alike = [each for each in known if _overlap(each.record, wanted) and _is_part(each.record, wanted)]
    if wanted.port:
        candidates = [each for each in same + alike if each.record.port == wanted.port]
        candidates += [each for each in same if each.record.first_port == wanted.port]
    else:
        candidates = [each for each in same if not each.record.port and not each.is_in_use()]
    if candidates:
        return candidates[0]
    has_changed_port = len(same) == 1 and wanted.repositories and not same[0].is_in_use()
    return same[0] if has_changed_port else None


def _take_over(data: DataDir, wanted: Record, others: list[DataDir]) -> None:
    record = data.record
    if not (record.started_at or data.has_run()):
        record.must_enable_keys = _replaces_one_with_keys(wanted, others)
    elif record.started_at and record.port != wanted.port:
        log.info("this cluster was on port %d when it last ran", record.port)
    if not record.started_at:
        record.first_port = wanted.port
    record.repositories, record.port, record.started_at = wanted.repositories, wanted.port, time.time()


def _replaces_one_with_keys(wanted: Record, others: list[DataDir]) -> bool:
    """For a new cluster, which may be an old one that has moved."""
    last_on_port = [each for each in others if wanted.port and each.record.port == wanted.port][:1]
    related = [each for each in others if _overlap(each.record, wanted) and not each.is_in_use()]
    if not (earlier := last_on_port + related):
        return False
    keyed = next((each for each in earlier if each.has_had_keys()), None)
    nearest = keyed or earlier[0]
    log.log(
        logging.WARNING if keyed else logging.INFO,
        "this is a new cluster%s. To go on with the one that served %s on port %d, give --data-dir %s",
        ", and it refuses callers without a key because it may be replacing one that had keys" if keyed else "",
        ", ".join(map(min, nearest.record.repositories)) or "pushed models",
        nearest.record.port,
        nearest.path.resolve(),
    )
    return keyed is not None


def _has_all(one: Record, other: Record) -> bool:
    return all(any(names & own for own in one.repositories) for names in other.repositories)


def _is_part(one: Record, other: Record) -> bool:
    return _has_all(one, other) or _has_all(other, one)


def _overlap(one: Record, other: Record) -> bool:
    return any(names & own for own in one.repositories for names in other.repositories)
