"""What each NATS user may do, as nats-server's configuration writes it. docs/deploying.md gives the reasons.

`inferbus up` imports this before anything else starts, so it spells out its subjects rather than import a NATS client.
"""

GATEWAY, WORKER, OPERATOR, PRODUCER = "gateway", "worker", "operator", "producer"
SERVERS = (GATEWAY, WORKER, OPERATOR)  # an operator may run either of the others
FROM = "inferbus.from."
CROSSING_REPLY = "_R_."  # begins the reply addresses that NATS makes between accounts; no client can give one
ROOM_PROBE = "inferbus_room_v1"  # a stream that is made and deleted to learn how much memory NATS has
# That this empty stream exists says that the cluster has had keys. Only the operator's user can delete it.
KEYS_STREAM = "inferbus_keys_required_v1"

Permissions = dict[str, dict[str, list[str]]]

_OURS = "inferbus.v1"
_API = "$JS.API"
_JOB_STREAMS = [f"inferbus_jobs_v1_{name}" for name in ("record", "data", "work")]
_MODEL_BUCKET = "inferbus_v1_models"
_MODEL_STREAM = f"OBJ_{_MODEL_BUCKET}"

_CALLING = [
    *(f"{_OURS}.{kind}.*" for kind in ("infer", "background", "cancel", "credit", "serving")),
    f"{_OURS}.sequence.*.*",
    f"{_API}.STREAM.INFO.*",
    f"{_API}.CONSUMER.INFO.*.workers",
]
_SERVING = [
    "_INBOX.>",
    f"{_OURS}.tensor.>",
    f"{_OURS}.jobstore.>",
    f"{_API}.STREAM.MSG.GET.*",
    f"{_API}.STREAM.MSG.DELETE.*",
    # While there is no worker, a gateway keeps the queues in being and answers their roll calls.
    f"{_API}.STREAM.CREATE.*",
    f"{_API}.CONSUMER.DURABLE.CREATE.*.workers",
    # To set limits and replicas.
    f"{_API}.STREAM.LIST",
    f"{_API}.STREAM.UPDATE.*",
    f"{_API}.STREAM.DELETE.{ROOM_PROBE}",
]
_WORKING = [
    f"{_OURS}.inbox.>",
    "$JS.ACK.>",
    "$JS.FC.>",
    f"$O.{_MODEL_BUCKET}.>",
    f"{_API}.STREAM.PURGE.{_MODEL_STREAM}",
    f"{_API}.CONSUMER.>",
]


def is_producer(user: str) -> bool:
    return user.partition("-")[0] == PRODUCER


def tenant_of(user: str) -> str:
    """The user producer-NAME acts for the tenant NAME, and plain `producer` for the tenant of that name."""
    return (user.partition("-")[2] or user) if is_producer(user) else ""


def sent_by(producer: str, subject: str) -> str:
    """Where the servers get what a producer with an account of its own publishes on `subject`."""
    return f"{FROM}{producer}.{subject}"


def permissions_of(user: str) -> Permissions:
    own = [f"{_OURS}.inbox.{user}.*", f"{_OURS}.tensor.{user}.*.*", f"_INBOX.{user}.>"]
    heard = [*own, f"{_OURS}.jobs.*.*", *(f"{_OURS}.{kind}.*" for kind in ("cancel", "credit", "serving"))]
    asked = [f"{_OURS}.tensor.{user}.*.read", f"{_OURS}.jobs.*.*", f"{_OURS}.serving.*"]
    heard += [sent_by("*", subject) for subject in asked]
    if user == OPERATOR:
        return _permissions([">"], [">"])
    if user == GATEWAY:
        return _permissions([*_CALLING, *_SERVING], heard, _stream_calls([_MODEL_STREAM]))
    if user == WORKER:
        heard += [f"{_OURS}.sequence.*.*", sent_by("*", f"{_OURS}.sequence.*.*"), f"{_OURS}.jobstore.notice"]
        return _permissions([*_CALLING, *_SERVING, *_WORKING], heard)
    publish = [*_CALLING, f"_INBOX.{user}.>", f"{CROSSING_REPLY}>", f"{_OURS}.jobs.{tenant_of(user)}.*"]
    publish += [f"{_OURS}.tensor.{server}.*.*" for server in SERVERS]
    return _permissions(publish, own, _stream_calls([*_JOB_STREAMS, _MODEL_STREAM]))


def _stream_calls(streams: list[str]) -> list[str]:
    """A wildcard cannot tell a model's queue from the other streams, so those are taken out by name."""
    return [f"{_API}.STREAM.{action}.{stream}" for action in ("*", "MSG.*") for stream in streams]


def _permissions(publish: list[str], subscribe: list[str], but_not: list[str] | None = None) -> Permissions:
    return {"publish": {"allow": publish, "deny": but_not or []}, "subscribe": {"allow": subscribe}}
