"""What a hub and its members say to each other. Both run the same release, so there is no format to keep."""

from msgspec import Struct

from inferbus.protocol.traces import Visit
from inferbus.system.errors import Code
from inferbus.tracing.settings import Setting
from inferbus_gateway.core.registrations import Registration
from inferbus_gateway.metrics.process_stats import ProcessStats

STATUS_EVERY_S = 0.25

SequenceKey = tuple[str, int | str | float | bool]  # a model, and whatever a client gave as the id


class Message(Struct, tag=True, array_like=True):
    pass


class Answer(Message):
    stats: ProcessStats | None = None
    failure: tuple[Code, str] | None = None


# From a member to the hub.


class Join(Message):
    """The member is given every region, and from then on connections."""

    pid: int


class Status(Message):
    """Also shows that the member's event loop runs."""

    started: bool = False
    draining: bool = False
    problem: str = "the gateway is starting"  # why it is not ready
    busy: bool = False  # while it drains: it has calls or sequences open, perhaps taken up since it had drained


class Drained(Message):
    """Answered once the members that are stopping have all drained."""


class Traced(Message):
    visits: list[Visit]
    setting: Setting


# From the hub to a member.


class Connection(Message):
    """Comes with the socket."""

    protocol: str


class AllStarted(Message):
    pass


# From any member, through the hub, to all.


class AddRegion(Message):
    """System memory comes with its file, since its client may remove the name once it is registered."""

    tenant: str
    asked: Registration


class DropRegions(Message):
    tenant: str
    name: str  # none means all
    kind: str


class Refresh(Message):
    """Read the registry now."""


class SequenceEnded(Message):
    key: SequenceKey


class Report(Message):
    """Answered with figures."""


AnyMessage = (Answer | Join | Status | Drained | Traced | Connection | AllStarted) | (
    AddRegion | DropRegions | Refresh | SequenceEnded | Report
)
