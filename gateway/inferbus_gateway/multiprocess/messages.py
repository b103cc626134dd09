"""What a coordinator and its gateway processes say to each other. They run one release, so no format is kept."""

from msgspec import Struct

from inferbus.protocol.traces import Visit
from inferbus.system.errors import Code
from inferbus.tracing.settings import Setting
from inferbus_gateway.core.registrations import Registration, SequenceKey
from inferbus_gateway.metrics.process_stats import ProcessStats

STATUS_EVERY_S = 0.25


class Message(Struct, tag=True, array_like=True):
    pass


class Answer(Message):
    stats: ProcessStats | None = None
    failure: tuple[Code, str] | None = None


# From a process to the coordinator.


class Join(Message):
    """The process is given every region, and from then on connections."""

    pid: int


class Status(Message):
    """Also shows that the process's event loop runs."""

    started: bool = False
    draining: bool = False
    problem: str = "the gateway is starting"  # why it is not ready
    busy: bool = False  # while it drains: it has calls or sequences open, perhaps taken up since it had drained


class Drained(Message):
    """Answered once the processes that are stopping have all drained."""


class Traced(Message):
    visits: list[Visit]
    setting: Setting


# From the coordinator to a process.


class Connection(Message):
    """Comes with the socket."""

    protocol: str


class AllStarted(Message):
    pass


# From any process, through the coordinator, to all.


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
    """Answered with stats."""


AnyMessage = (Answer | Join | Status | Drained | Traced | Connection | AllStarted) | (
    AddRegion | DropRegions | Refresh | SequenceEnded | Report
)
