"""Sends a loop turn's replies, grouped by inbox, and only then the acks that they allow."""

from inferbus.bus.nats import subjects
from inferbus.bus.nats.exporter import TensorExporter
from inferbus.bus.nats.link import Link
from inferbus.bus.nats.pacing import GROUP_BYTES
from inferbus.bus.nats.submitter import Submitter
from inferbus.protocol import wire
from inferbus.protocol.context import tenant_in
from inferbus.protocol.messages import Reply, Request
from inferbus.protocol.tensors import fit_inline
from inferbus.system.errors import Code, InferError

LOAN_MARGIN_S = 30  # beyond the request's own timeout


class Replier:
    def __init__(self, link: Link, exporter: TensorExporter, submitter: Submitter) -> None:
        self._link = link
        self._exporter = exporter
        self._submitter = submitter
        self._replies: dict[str, list[bytes]] = {}
        self._acks: list[tuple[str, bytes]] = []
        self._generation = 0

    def send(self, sender: str, number: int, reply: Reply, request: Request | None = None, index: int = 0) -> bool:
        """False says that an error went in its place, which ends the request for its caller.

        Only a reply with outputs needs its `request`.
        """
        if sender == self._link.caller_id:  # a step of an ensemble that this worker runs
            self._submitter.answer(number, reply, index)
            return True
        sent = True
        try:
            outputs, export = reply.outputs, None
            if request is not None and not fit_inline(outputs, self._link.max_inline_bytes):
                for_s = request.timeout_s + LOAN_MARGIN_S
                outputs, export = self._exporter.export_large(outputs, for_s, tenant_in(request.parameters))
            entry = wire.pack_reply(number, reply, outputs, export.key if export else None, index)
            if len(entry) > self._link.max_message_bytes and reply.visits:  # a trace must not cost the answer
                reply.visits = None
                entry = wire.pack_reply(number, reply, outputs, export.key if export else None, index)
            if len(entry) > self._link.max_message_bytes:
                raise InferError(Code.INTERNAL, "the reply has too many outputs for one message; raise max_payload")
        except InferError as error:
            entry, sent = wire.pack_reply(number, Reply.failure(error), [], None, index), False
        if entries := self._replies.get(sender):
            entries.append(entry)
        else:
            self._replies[sender] = [entry]
            self._link.before_writing(self._post)
        return sent

    def acknowledge(self, subject: str, verdict: bytes) -> None:
        if self._generation != self._link.generation:
            self._generation, self._acks = self._link.generation, []
        self._acks.append((subject, verdict))
        self._link.before_writing(self._post)

    def _post(self) -> None:
        replies, self._replies = self._replies, {}
        acks, self._acks = self._acks, []
        for sender, entries in replies.items():
            for group in wire.in_groups(entries, wire.MAX_ENTRIES, min(GROUP_BYTES, self._link.max_message_bytes)):
                self._link.post(subjects.inbox(sender), wire.pack_envelope(self._link.id, entries[group]))
        if self._generation == self._link.generation:  # after a restart, an old ack could match a new message
            for subject, verdict in acks:
                self._link.post(subject, verdict)
