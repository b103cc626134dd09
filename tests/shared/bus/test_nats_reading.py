from hypothesis import given
from hypothesis import strategies as st

from inferbus.bus.nats.connection import DirectClient

OURS, THEIRS = 1, 2
STATUS = b"NATS/1.0 408 Request Timeout\r\n\r\n"

subjects = st.text("ab.\xa0\x85\xff\x0b", min_size=1, max_size=5)
bodies = st.binary(max_size=40) | st.sampled_from([b"\r\n", b"MSG a 1 2\r\nab\r\n", b"PING\r\n"])
headers = st.sampled_from([b"", STATUS, b"NATS/1.0\r\n\xff: \xfe\r\n\r\n", b"junk"])
messages = st.tuples(st.sampled_from([OURS, THEIRS]), subjects, st.just("") | subjects, headers, bodies)
controls = st.sampled_from([b"PING\r\n", b"PONG\r\n", b"-ERR 'MSG a 1 2'\r\n", b'INFO {"a":1}\r\n'])


def written(sid, subject, reply, header, body):
    sizes = f"{len(header)} {len(header) + len(body)}" if header else len(body)
    line = f"{'HMSG' if header else 'MSG'} {subject} {sid} {reply + ' ' if reply else ''}{sizes}\r\n"
    return line.encode("latin-1") + header + body + b"\r\n"


@given(st.lists(messages | controls, max_size=8), st.lists(st.integers(1, 60), min_size=1, max_size=5))
def test_however_it_is_cut_our_messages_are_handled_and_the_rest_is_left_whole(sent, sizes):
    client, handled, left = DirectClient(), [], bytearray()
    client._handlers[OURS], client._pass_on = handled.append, left.extend
    stream = b"".join(each if isinstance(each, bytes) else written(*each) for each in sent)
    while stream:
        sizes.append(size := sizes.pop(0))
        client._receive(stream[:size])
        stream = stream[size:]
    ours = [each for each in sent if isinstance(each, tuple) and each[0] == OURS]
    assert [(m.subject, m.reply, m.headers, m.data) for m in handled] == [
        (subject, reply, {"Status": "408"} if header == STATUS else None, body)
        for _, subject, reply, header, body in ours
    ]
    assert left == b"".join(each if isinstance(each, bytes) else written(*each) for each in sent if each not in ours)
