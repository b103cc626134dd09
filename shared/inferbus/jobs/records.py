"""What is stored of a job, what its owner is told, and the limits. No I/O."""

import hashlib
import re
import secrets
import zlib
from collections.abc import Iterable, Sequence
from typing import Literal, Self

import msgspec
from msgspec import Struct

from inferbus.protocol.messages import MAX_TENSORS, Parameters, Pins, checked_parameters
from inferbus.protocol.pins import joint_fingerprint
from inferbus.protocol.traces import Trace
from inferbus.system.errors import Code, InferError, invalid, quoted

FORMAT = 1
DEFAULT_KEEP_S = 7 * 24 * 3600.0
MAX_KEEP_S = 366 * 24 * 3600.0
MAX_JOBS = 10_000  # of one owner, until they expire
MAX_NAME_BYTES = 512  # of a key, or a model's name
MAX_ORDER_BYTES = 64 * 1024
MAX_ROW_BYTES = 256 * 2**20
PART_ROWS = 256  # no part crosses a multiple of this, so a row's part is never far to seek
PART_BYTES = 256 * 1024

_FIRST_PART_ROWS = 8
_PARTS_A_JOB = 64  # at the least, so that the rows of a small job are shared among workers too
_SLOT_CHARS = 20
_ID = re.compile(r"[0-9a-f]{28}")

State = Literal["open", "running", "done", "cancelled"]


class Job(Struct, frozen=True):
    """A job as it stands. Results can be read for its first `answered` rows, of which `failed` have an error.

    It is `open` until its last row has been submitted. Times are seconds since 1970.
    """

    id: str
    key: str
    model: str
    state: State
    rows: int
    answered: int
    failed: int
    created_at: float
    expires_at: float | None  # none while rows wait
    version: int | None = None  # the one that scores it, which is chosen when its first rows run
    fingerprint: str = ""  # of that version, and of the models that it runs
    runs: tuple[str, ...] = ()  # those models: its steps, and any that its rows have called so far


class Order(Struct, frozen=True):
    """What is to be done with each row."""

    model: str
    version: int | None = None
    outputs: tuple[str, ...] = ()
    parameters: Parameters | None = None

    def checked(self) -> Self:
        _check_name("the model's name", self.model)
        checked_parameters(self.parameters or {})
        if self.version is not None and not 0 <= self.version < 2**63:
            raise invalid(f"the model version is {quoted(self.version)}; expected a whole number")
        if len(self.outputs) > MAX_TENSORS or len(msgspec.msgpack.encode(self)) > MAX_ORDER_BYTES:
            raise invalid(f"the job's outputs and parameters exceed {MAX_ORDER_BYTES} bytes, or {MAX_TENSORS} names")
        return self


class Record(Struct):
    id: str
    key: str
    order: Order
    keep_s: float
    created_at: float
    changed_at: float
    rows: int = 0
    checksum: int = 0  # of those rows
    answered: int = 0
    failed: int = 0
    sealed: bool = False
    cancelled: bool = False
    row_bytes: int = 0  # of the rows that are not yet counted as answered
    answer_bytes: int = 0
    pins: Pins | None = None  # a copy; see `JobStore.pin`
    trace: Trace | None = None

    @property
    def has_work(self) -> bool:
        return self.answered < self.rows and not self.cancelled

    def count_answers(self, part: "Part") -> None:
        self.answered, self.failed = self.answered + part.count, self.failed + part.failed
        self.row_bytes, self.answer_bytes = self.row_bytes - part.row_bytes, self.answer_bytes + part.answer_bytes

    def has_expired(self, now: float) -> bool:
        return not self.has_work and now >= self.changed_at + self.keep_s

    def as_job(self) -> Job:
        ended: State = "running" if self.has_work else "done"
        state: State = "cancelled" if self.cancelled else ended if self.sealed else "open"
        expires_at = None if self.has_work else self.changed_at + self.keep_s
        counts = self.rows, self.answered, self.failed
        job = Job(self.id, self.key, model := self.order.model, state, *counts, self.created_at, expires_at)
        if not (pins := self.pins):
            return job
        runs = tuple(sorted(pins.keys() - {model}))
        return msgspec.structs.replace(job, version=pins[model].version, fingerprint=joint_fingerprint(pins), runs=runs)


class Part(Struct):
    """Rows that one worker takes together. Their answers replace them, so that each is stored once."""

    count: int
    checksum: int  # of the job's rows, up to the last of these
    answered: int = 0
    failed: int = 0
    tries: int = 0  # of the first unanswered row, counted once workers have been lost with this part
    content: bytes | list[int] = b""  # a `Content`, or the numbers of the messages that hold it
    row_bytes: int = 0  # as they were submitted
    answer_bytes: int = 0

    @property
    def done(self) -> bool:
        return self.answered == self.count


class Content(Struct):
    answers: list[bytes | list[int]]  # of the first rows
    rows: list[bytes]  # the rest


def new_record(owner: str, key: str, order: Order, keep_s: float, now: float) -> Record:
    """An id begins with its key's slot. The rest tells it from an expired job that had the same key."""
    _check_name("the job's key", key)
    if not 0 < keep_s <= MAX_KEEP_S:
        raise invalid(f"results are to be kept for {keep_s} s; expected more than 0 and at most {MAX_KEEP_S:.0f}")
    slot = hashlib.sha256(f"{owner} {key}".encode()).hexdigest()[:_SLOT_CHARS]
    return Record(slot + secrets.token_hex(4), key, order.checked(), keep_s, now, now)


def slot_of(job_id: str) -> str:
    if not _ID.fullmatch(job_id):
        raise no_such_job(job_id)
    return job_id[:_SLOT_CHARS]


def checksum_of(rows: Iterable[bytes], before: int = 0) -> int:
    for row in rows:
        before = zlib.crc32(row, before)
    return before


def next_part(first: int, rows: Sequence[bytes], start: int) -> Sequence[bytes]:
    """The part that begins at row `first` of its job, which is `rows[start]`."""
    most = max(_FIRST_PART_ROWS, 1 << (first // _PARTS_A_JOB).bit_length() >> 1)
    most = min(most, PART_ROWS)
    part, size = rows[start : start + most - first % most], 0
    for count, row in enumerate(part):
        if (size := size + len(row)) > PART_BYTES and count:
            return part[:count]
    return part


def no_such_job(job_id: str) -> InferError:
    return InferError(Code.NOT_FOUND, f"there is no job {quoted(job_id)}; it may have expired, or be another owner's")


def key_taken(key: str, difference: str) -> InferError:
    return InferError(Code.ALREADY_EXISTS, f"the job with key {quoted(key)} has {difference}; choose another key")


def _check_name(what: str, name: str) -> None:
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise invalid(f"{what} is {quoted(name)}; expected 1 to {MAX_NAME_BYTES} bytes")
