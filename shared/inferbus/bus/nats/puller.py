"""Keeps a model's queue in being, and a standing pull on it as large as the worker has room for."""

import asyncio
import logging
import time
from collections.abc import Callable

from nats.aio.msg import Msg

from inferbus.bus.base import MAX_QUEUED, Holdings
from inferbus.bus.nats import jetstream, subjects
from inferbus.bus.nats.link import RETRY_S, Link
from inferbus.bus.nats.pacing import PullWindow
from inferbus.system import tasks
from inferbus.system.errors import quoted

log = logging.getLogger(__name__)

CHECK_S = 1
OVERLAP_S = 0.01
SWEEP_S = 0.005
SWEEP_MESSAGES = 256
SPARE_SWEEP_S = 0.05


class Puller:
    def __init__(
        self,
        link: Link,
        model: str,
        window: int,
        receive: Callable[[Msg], int],
        holds_sequences: Callable[[], bool] = lambda: False,
        background: bool = False,
    ) -> None:
        """`receive` takes a message, and says how many requests it held."""
        self.holdings = Holdings(self._want_more)
        self._holds_sequences = holds_sequences
        self._link = link
        self._model = model
        self._background = background
        self._receive = receive
        self._window = PullWindow(window)
        self._subject = jetstream.pull_subject(subjects.stream(model, background))
        self._inbox = subjects.private(link.id, "pull")
        self._sweep_inbox = f"{self._inbox}.swept"
        self._takes_all_waiting = self._pulling = self._stopped = False
        self._in_doubt = False  # of whether the queue exists
        self._next_sweep: asyncio.TimerHandle | None = None
        self._pulls_end_at = self._heard_at = 0.0
        self._ready, self._look_again = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None

    @property
    def waits_for_work(self) -> bool:
        return bool(self._window.asked) and self.holdings.in_window < self._window.size and not self._stopped

    async def start(self) -> None:
        """Returns once the queue exists, however long NATS is away."""
        await self._link.subscribe(self._inbox, self._receive_pulled)
        await self._link.subscribe(self._sweep_inbox, self._receive_swept)
        self._link.on_connect.append(self._start_over)
        self._task = tasks.spawn(self._keep_pulling())
        await self._ready.wait()

    async def stop(self) -> None:
        """Messages that are already on their way are still received."""
        task, self._task, self._stopped = self._task, None, True
        if task is not None:
            self._link.on_connect.remove(self._start_over)
            await self._link.unsubscribe(self._inbox)
            await self._link.unsubscribe(self._sweep_inbox)
            await tasks.end_loops(task)

    def resize(self, window: int, takes_all_waiting: bool) -> None:
        self._window.size, self._takes_all_waiting = window, takes_all_waiting
        self._want_more()

    def _receive_pulled(self, message: Msg) -> None:
        if message.reply:
            self._in_doubt, self._heard_at = False, time.monotonic()
            self._window.received(self._receive(message))
            self._want_more()
        elif (message.headers or {}).get("Status") == "408":
            self._heard_at = time.monotonic()
        else:
            self._pulling = False

    def _receive_swept(self, message: Msg) -> None:
        if message.reply:
            self._receive(message)

    def _want_more(self) -> None:
        self._link.before_writing(self._top_up)

    def _top_up(self) -> None:
        if not self._pulling or self._stopped:
            return
        if count := self._window.top_up(self.holdings.in_window):
            self._pull(count)
        elif (self._takes_all_waiting or self._takes_a_spare) and not self._window.asked and self._next_sweep is None:
            delay_s = SWEEP_S if self._takes_all_waiting else SPARE_SWEEP_S
            self._next_sweep = asyncio.get_running_loop().call_later(delay_s, self._sweep)

    def _pull(self, count: int) -> None:
        """Pulls all end together, by this clock: nats-server 2.9 does not always say when one has expired."""
        now = time.monotonic()
        if not self._pulls_end_at:
            self._pulls_end_at = now + jetstream.PULL_EXPIRES_S
            asyncio.get_running_loop().call_later(jetstream.PULL_EXPIRES_S - OVERLAP_S, self._renew_pulls)
        self._link.post(
            self._subject, jetstream.pull_request(count, max(self._pulls_end_at - now, OVERLAP_S)), self._inbox
        )

    def _renew_pulls(self) -> None:
        self._pulls_end_at = self._window.asked = 0
        self._top_up()

    @property
    def _takes_a_spare(self) -> bool:
        """Sequences may fill every window for long, and a request of one that has ended must still be refused."""
        return self.holdings.in_window == self._window.size and self._holds_sequences()

    def _sweep(self) -> None:
        """Workers with room have standing pulls, so what is still in the queue is wanted by none of them."""
        self._next_sweep = None
        count = SWEEP_MESSAGES if self._takes_all_waiting else int(self._takes_a_spare)
        if count and not self._stopped and self.holdings.unanswered < MAX_QUEUED:
            self._link.post(self._subject, jetstream.sweep_request(count), self._sweep_inbox)
        self._want_more()

    def _start_over(self) -> None:
        self._pulling = False
        self._look_again.set()

    async def _keep_pulling(self) -> None:
        reported = ""
        while True:
            if not self._window.asked:
                self._heard_at = time.monotonic()
            # nats-server 2.9 meets a pull on a lost consumer with silence.
            self._in_doubt |= time.monotonic() - self._heard_at > jetstream.PULL_EXPIRES_S + CHECK_S
            if (self._in_doubt or not self._pulling) and self._link.connected:
                try:
                    await jetstream.ensure_queue(self._link, self._model, self._background)
                except jetstream.JetStreamError as error:
                    if str(error) != reported:
                        log.warning("cannot make the queue of model %s: %s", quoted(self._model), error)
                    reported, self._in_doubt = str(error), True
                else:
                    self._in_doubt = False
                    self._ready.set()
                if self._ready.is_set():  # a cluster's queues may work while it can answer no questions about them
                    self._pulling, self._window.asked, self._heard_at = True, 0, time.monotonic()
                    self._top_up()
            await tasks.wait_for(self._look_again, CHECK_S if self._pulling else RETRY_S)
            self._look_again.clear()
