"""JetStream's files as a store of values, each changed only by whoever has seen the one before."""

import contextlib
import secrets
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from inferbus.bus.nats.link import LINK_ERRORS, Link
from inferbus.jobs import subjects
from inferbus.jobs.records import FORMAT
from inferbus.system.errors import Code, InferError

T = TypeVar("T")

TIMEOUT_S = 5
PIECE_BYTES = 512 * 1024
NEW = 0  # the revision of what does not exist

_REPLICAS = 3
_MISSING = (10014, 10037, 10059)  # a consumer, a message, a stream
_CONFLICTS = (10071, 10164)
_NO_ROOM = (10002, 10023)  # in the account, or on the server
_TOO_FEW_SERVERS = (10005, 10023, 10074)
_LATEST_ONLY = {"max_msgs_per_subject": 1}
_STREAMS: dict[str, Mapping[str, object]] = {
    subjects.RECORDS: _LATEST_ONLY,
    subjects.DATA: _LATEST_ONLY,
    subjects.WORK: {"retention": "workqueue"},
}


class FullError(InferError):
    """Nothing can be written, though things can be read and deleted."""

    def __init__(self) -> None:
        problem = "JetStream's disk is full; cancel a job, wait for some to expire, or raise its max_file_store"
        super().__init__(Code.RESOURCE_EXHAUSTED, problem)


class _Message(Struct):
    seq: int
    data: bytes = b""


class JobStorage:
    """Whatever goes wrong is an `InferError`, after which a write may or may not have happened."""

    def __init__(self, link: Link) -> None:
        self.link = link  # for `queue`, which is the rest of what jobs ask of JetStream

    @property
    def connected(self) -> bool:
        return self.link.connected

    @property
    def max_message_bytes(self) -> int:
        return self.link.max_message_bytes

    def notify(self, notice: bytes) -> None:
        self.link.post(subjects.NOTICES, notice)

    async def watch(self, on_notice: Callable[[bytes], None], on_connect: Callable[[], None]) -> None:
        await self.link.subscribe(subjects.NOTICES, lambda notice: on_notice(notice.data))
        self.link.on_connect.append(on_connect)

    async def ensure_streams(self) -> None:
        """An operator may have tuned what exists, so it is left as it is."""
        for name, limits in _STREAMS.items():
            if await self.api(f"STREAM.INFO.{name}") is None:
                config = {"name": name, "subjects": [subjects.everything_in(name)], "storage": "file", **limits}
                # Silence or an election is no reason to settle, for good, for one copy.
                replicated = msgspec.json.encode(config | {"num_replicas": _REPLICAS})
                if _has_error(await self._ask(f"$JS.API.STREAM.CREATE.{name}", replicated), _TOO_FEW_SERVERS):
                    await self.api(f"STREAM.CREATE.{name}", config)

    async def get(self, stream: str, subject: str, kind: type[T]) -> tuple[T, int] | None:
        """A value and its revision."""
        message = await self._message(stream, {"last_by_subj": subject})
        return None if message is None else (unpack_stored(message.data, kind), message.seq)

    async def put(self, subject: str, value: object, replacing: int | None) -> int | None:
        """The new revision, or None if another has come since `replacing`."""
        return await self._publish(subject, msgspec.msgpack.encode((FORMAT, value)), replacing)

    async def stow(
        self, job_id: str, content: bytes | memoryview, inline_bytes: int = PIECE_BYTES
    ) -> bytes | list[int]:
        """The content itself if it is small, or else the numbers of the messages that now hold it."""
        size, name = min(PIECE_BYTES, self.link.max_message_bytes - 1024), secrets.token_hex(8)
        if len(content) <= min(size, inline_bytes):
            return bytes(content)
        numbers: list[int] = []
        try:
            for at in range(0, len(content), size):
                piece = bytes(content[at : at + size])
                numbers.append(await self._publish(subjects.data(job_id, f"{name}-{at}"), piece, None) or NEW)
        except FullError:  # or each attempt would take what room has been made
            await self.drop(numbers)
            raise
        return numbers

    async def unstow(self, stowed: bytes | list[int]) -> bytes:
        if isinstance(stowed, bytes):
            return stowed
        pieces = []
        for number in stowed:
            if (message := await self._message(subjects.DATA, {"seq": number})) is None:
                raise InferError(Code.ABORTED, "a part of the job has just been replaced, or is lost; retry")
            pieces.append(message.data)
        return b"".join(pieces)

    async def drop(self, stowed: bytes | list[int]) -> None:
        for number in () if isinstance(stowed, bytes) else stowed:
            await self.delete(subjects.DATA, number)

    async def delete(self, stream: str, revision: int) -> None:
        with contextlib.suppress(InferError):  # gone already, or left for the next sweep
            await self.api(f"STREAM.MSG.DELETE.{stream}", {"seq": revision, "no_erase": True})

    async def delete_each(self, stream: str, pattern: str) -> None:
        """After a purge by subject, nats-server 2.9 counts the room as still taken, and its consumers skip messages."""
        after = 0
        while message := await self._message(stream, {"seq": after + 1, "next_by_subj": pattern}):
            await self.delete(stream, after := message.seq)

    async def counts(self, stream: str, pattern: str) -> dict[str, int]:
        """How many messages each subject has."""
        found: dict[str, int] = {}
        while True:
            page = await self.api(f"STREAM.INFO.{stream}", {"subjects_filter": pattern, "offset": len(found)})
            before = len(found)
            found |= (page["state"].get("subjects") or {}) if page else {}
            if len(found) == before or len(found) >= page.get("total", 0):
                return found

    async def api(self, operation: str, body: object = None) -> Any:
        """None if there is no such thing."""
        response = await self._ask(f"$JS.API.{operation}", b"" if body is None else msgspec.json.encode(body))
        return None if _has_error(response, _MISSING) else response

    async def _message(self, stream: str, which: Mapping[str, object]) -> _Message | None:
        found = await self.api(f"STREAM.MSG.GET.{stream}", which)
        return None if found is None else msgspec.convert(found["message"], _Message)

    async def _publish(self, subject: str, payload: bytes, replacing: int | None) -> int | None:
        headers = None if replacing is None else {"Nats-Expected-Last-Subject-Sequence": str(replacing)}
        ack = await self._ask(subject, payload, headers)
        error = ack.get("error", {})
        if error.get("err_code") in _NO_ROOM or "no space left" in error.get("description", ""):
            raise FullError
        return None if _has_error(ack, _CONFLICTS) else int(ack["seq"])

    async def _ask(self, subject: str, payload: bytes, headers: dict[str, str] | None = None) -> Any:
        try:
            return msgspec.json.decode(await self.link.request_while_connected(subject, payload, TIMEOUT_S, headers))
        except LINK_ERRORS as error:
            problem = f"JetStream, which keeps jobs, does not answer ({str(error) or 'timeout'})"
            raise InferError(Code.UNAVAILABLE, f"{problem}; check nats-server, then retry") from None


def unpack_stored(stored: bytes, kind: type[T]) -> T:
    try:
        version, value = msgspec.msgpack.decode(stored, type=tuple[int, msgspec.Raw])
        if version == FORMAT:
            return msgspec.msgpack.decode(value, type=kind)
        problem = f"is in format {version}, and this release reads format {FORMAT}"
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        problem = f"cannot be read: {error}"
    raise InferError(Code.INTERNAL, f"what is stored of a job {problem}")


def _has_error(response: Any, expected: tuple[int, ...]) -> bool:
    error = response.get("error")
    if error and error.get("err_code") not in expected:
        raise InferError(Code.UNAVAILABLE, f"JetStream, which keeps jobs, refused: {error.get('description')}")
    return bool(error)
