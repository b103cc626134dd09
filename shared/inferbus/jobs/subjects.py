"""The subjects and streams of jobs. An `owner` is always one word of a subject, as `owner_of` gives it."""

import re
from urllib.parse import unquote

from inferbus.bus.nats.subjects import STORE, model_token

SERVICE = "inferbus.v1.jobs"  # all that a producer uses
NOTICES = f"{STORE}.notice"  # empty when there is new work, or the id of a job that was cancelled
SWEEP = f"{STORE}.record.sweep"

RECORDS, DATA, WORK = (f"inferbus_jobs_v1_{name}" for name in ("record", "data", "work"))
NO_TENANT = "="

_OWNER = re.compile(r"[A-Za-z0-9_=-]{1,200}")


def owner_of(tenant: str) -> str:
    return model_token(tenant) if tenant else NO_TENANT


def tenant_of(owner: str) -> str:
    """A name too long for a subject is known by its hash."""
    return "" if owner == NO_TENANT else owner if owner.startswith("==") else unquote(owner.replace("=", "%"))


def is_owner(word: str) -> bool:
    return _OWNER.fullmatch(word) is not None


def question(owner: str, action: str) -> str:
    return f"{SERVICE}.{owner}.{action}"


def everything_in(stream: str) -> str:
    return f"{STORE}.{stream.rpartition('_')[2]}.>"


def record(owner: str, slot: str) -> str:
    return f"{STORE}.record.{owner}.{slot}"


def data(job_id: str, name: object) -> str:
    """A part is named by its first row."""
    return f"{STORE}.data.{job_id}.{name}"


def pins(job_id: str) -> str:
    return data(job_id, "pins")


def work(model: str, owner: str, job_id: str = "*", rows: object = "*") -> str:
    """With the rows in the subject, the stream's own counts tell how many wait."""
    return f"{STORE}.work.{model_token(model)}.{owner}.{job_id}.{rows}"
