"""What each NATS user may do, as nats-server's configuration writes it. docs/brokers.md gives the reasons."""

GATEWAY, WORKER, OPERATOR, PRODUCER = "gateway", "worker", "operator", "producer"

_OURS = "inferbus.v1"
_API = "$JS.API"
_JOB_STREAM = "inferbus_jobs_v1_"
_JOB_STREAM_CHANGES = (("CREATE", "record"), ("CREATE", "data"), ("CREATE", "work"), ("PURGE", "data"))


def is_producer(user: str) -> bool:
    return user.partition("-")[0] == PRODUCER


def permissions_of(user: str) -> dict[str, dict[str, list[str]]]:
    if user == OPERATOR:
        return {"publish": {"allow": [">"]}, "subscribe": {"allow": [">"]}}
    publish, subscribe = _calling(user)
    if user == GATEWAY:
        publish += [f"{_API}.STREAM.MSG.GET.*", f"{_API}.STREAM.MSG.DELETE.*"]
        publish += [f"{_API}.STREAM.{verb}.{_JOB_STREAM}{name}" for verb, name in _JOB_STREAM_CHANGES]
        publish += [f"{_OURS}.jobstore.>", f"{_OURS}.tensor.*.*.*", "_INBOX.>"]  # to keep jobs, and answer for them
        subscribe += [f"{_OURS}.jobs.*.*"]
    elif user == WORKER:
        publish += [f"{_OURS}.>", "_INBOX.>", "$JS.ACK.>", "$JS.FC.>", "$O.>", f"{_API}.>"]
        subscribe += [f"{_OURS}.{kind}.>" for kind in ("cancel", "credit", "serving", "sequence", "jobs", "jobstore")]
    elif is_producer(user):
        publish += [f"{_OURS}.jobs.{user.partition('-')[2] or '='}.*"]  # the owner of its jobs
    else:
        raise ValueError(f"no role has the user {user!r}")
    return {"publish": {"allow": publish}, "subscribe": {"allow": subscribe}}


def _calling(user: str) -> tuple[list[str], list[str]]:
    """What it takes to call a model. All that is read is under the user's own name."""
    publish = [f"{_OURS}.{kind}.*" for kind in ("infer", "background", "cancel", "credit", "serving")]
    publish += [f"{_OURS}.sequence.*.*", f"_INBOX.{user}.>", f"{_API}.STREAM.INFO.*", f"{_API}.CONSUMER.INFO.*.*"]
    for server in (WORKER, GATEWAY, OPERATOR):  # a gateway lends the results of jobs; an operator may run either
        # Not `allow_responses`: a user could send itself a message, and so earn the right to publish anywhere.
        publish += [f"{_OURS}.tensor.{server}.*.*", f"_INBOX.{server}.*.request.>"]
    return publish, [f"{_OURS}.inbox.{user}.*", f"{_OURS}.tensor.{user}.*.*", f"_INBOX.{user}.>"]
