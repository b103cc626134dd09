"""HTTP/2's state, with no socket."""

from unittest.mock import MagicMock

from hypothesis import given
from hypothesis import strategies as st

from inferbus_gateway.grpc import frames as h2
from inferbus_gateway.grpc.session import Http2Session


class Client:
    def __init__(self):
        self.received, self.streams, self.on_closed = bytearray(), [], MagicMock()
        self.session = Http2Session("here", self._accept, self.received.extend, self.on_closed)

    def _accept(self, stream, _headers):
        self.streams.append(stream)
        return MagicMock()

    def open(self, number, flags=h2.END_STREAM):
        self.session.receive(h2.HEADERS, h2.END_HEADERS | flags, number, b"")

    def take_frames(self):
        frames = []
        while self.received:
            length_and_kind, flags, _ = h2.HEAD.unpack_from(self.received)
            end = h2.HEAD.size + (length_and_kind >> 8)
            frames.append((length_and_kind & 0xFF, flags, bytes(self.received[h2.HEAD.size : end])))
            del self.received[:end]
        return frames


@given(st.lists(st.sampled_from([1, 9000, 16_384, 16_385, 70_000]), max_size=8), st.integers(5000, 90_000))
def test_answers_arrive_whole_and_never_exceed_the_windows(sizes, credit):
    client, window = Client(), h2.DEFAULT_WINDOW
    for number, size in enumerate(sizes):
        client.open(2 * number + 1)
        client.session.answer(client.streams[-1], b"headers", bytes(size), b"trailers")
        frames = client.take_frames()
        while (sent := sum(len(data) for kind, _, data in frames if kind == h2.DATA)) < size:
            assert sent <= window
            for stream_id in (0, 2 * number + 1):
                client.session.receive(h2.WINDOW_UPDATE, 0, stream_id, credit.to_bytes(4))
            window += credit
            frames += client.take_frames()
        window -= sent
        assert (sent, window >= 0) == (size, True)
        assert max(len(data) for *_, data in frames) <= h2.DEFAULT_FRAME_BYTES
        assert frames[0] == (h2.HEADERS, h2.END_HEADERS, b"headers")
        assert frames[-1] == (h2.HEADERS, h2.END_HEADERS | h2.END_STREAM, b"trailers")
    assert not client.session.has_streams


def test_a_pause_holds_data_back_until_it_ends():
    (client := Client()).open(1)
    client.session.pause(True)
    client.session.answer(client.streams[0], b"headers", b"body", b"trailers")
    assert [data for *_, data in client.take_frames()] == [b"headers"]
    client.session.pause(False)
    client.session.send_blocked()
    assert [data for *_, data in client.take_frames()] == [b"body", b"trailers"]


def test_an_answer_to_an_unfinished_request_resets_its_stream():
    (client := Client()).open(1, flags=0)
    client.session.answer(client.streams[0], b"headers", b"body", b"trailers")
    assert [kind for kind, *_ in client.take_frames()] == [h2.HEADERS, h2.DATA, h2.HEADERS, h2.RST_STREAM]


def test_a_closing_session_refuses_new_streams_and_ends_with_its_last_answer():
    (client := Client()).open(1)
    client.session.close()
    client.open(3)
    assert client.take_frames() == [(h2.RST_STREAM, 0, h2.Reason.REFUSED_STREAM.to_bytes(4))]
    client.on_closed.assert_not_called()
    client.session.answer(client.streams[0], b"headers", b"body", b"trailers")
    client.on_closed.assert_called_once()
