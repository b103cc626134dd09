"""The public clients: NumPy in and out, straight over NATS."""

import asyncio
import os
import weakref
from collections.abc import AsyncGenerator, AsyncIterable, Generator, Iterable, Mapping, Sequence
from functools import partial
from typing import Self, cast

import numpy as np
from numpy.typing import ArrayLike

from inferbus.bus.nats import NatsBus
from inferbus.caller import Caller
from inferbus.jobs.clients import AsyncJobs, Jobs
from inferbus.jobs.producer import Producer
from inferbus.jobs.records import Job as Job
from inferbus.mapping.feeding import feed, feed_async
from inferbus.mapping.mapper import Mapper
from inferbus.mapping.options import MapOptions, checked_timeout, output_names, version_number
from inferbus.mapping.rows import RowResult
from inferbus.protocol.arrays import Array, from_array, to_array
from inferbus.protocol.messages import DEFAULT_TIMEOUT_S, Parameters, Request, checked_parameters
from inferbus.protocol.tensors import Tensor
from inferbus.protocol.traces import Trace
from inferbus.system.cluster_file import read_cluster_file
from inferbus.system.errors import Code, InferError, SetupError, invalid
from inferbus.system.loop_thread import LoopThread
from inferbus.system.urls import nats_urls
from inferbus.transfer.pool import Pool


class AsyncClient:
    """Calls models over NATS, from one event loop. It connects on first use, and reconnects by itself.

    Without `nats_url` it uses INFERBUS_NATS, or else the cluster that `inferbus up` runs on this machine. The URL may
    hold a user and password or a token, and name files: `tls://HOST:4222?ca=FILE&cert=FILE&key=FILE&creds=FILE`.
    """

    def __init__(self, nats_url: str | None = None) -> None:
        self._url = nats_url or _url_in_variables() or _local_cluster_url()
        self._caller: Caller | None = None
        self._connecting = asyncio.Lock()
        self._mappers = weakref.WeakSet[Mapper]()
        self.jobs = AsyncJobs(self._producer)

    async def infer(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
        request_id: str = "",
        timeout_s: float = DEFAULT_TIMEOUT_S,
        traceparent: str = "",
    ) -> dict[str, Array]:
        """Run a model and give its outputs by name, or raise `InferError`.

        Shapes include the batch dimension. Leave the input arrays unchanged until the call ends. With a W3C
        `traceparent`, workers that export to OpenTelemetry continue that trace.
        """
        request = Request(
            model,
            [_to_tensor(name, value) for name, value in inputs.items()],
            version_number(version),
            output_names(outputs),
            request_id,
            checked_parameters(parameters or {}),
            checked_timeout(timeout_s),
            trace=Trace.read(traceparent) if traceparent else None,
        )
        reply = await (self._caller or await self._connect()).wait_for(request)
        if reply.error:
            raise reply.error
        return {tensor.name: _to_own_array(tensor) for tensor in reply.outputs}

    def map(
        self,
        model: str,
        rows: Iterable[object] | AsyncIterable[object],
        *,
        ordered: bool = True,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
        batch_size: int | None = None,
        background: bool = True,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        traceparent: str = "",
    ) -> AsyncGenerator[RowResult, None]:
        """The same as `Client.map`, for `async for`."""
        trace = Trace.read(traceparent)
        options = MapOptions(ordered, outputs, version, parameters, batch_size, background, timeout_s, trace)
        return feed_async(partial(self._open_mapper, model, options), rows)

    async def close(self) -> None:
        """Disconnect. Calls that are still waiting fail."""
        async with self._connecting:
            caller, self._caller = self._caller, None
            for mapper in self._mappers:
                mapper.stop()
            if caller is not None:
                for call in caller.unanswered():
                    call.abort(InferError(Code.CANCELLED, "the client was closed before the answer came"))
                await caller.bus.close()

    async def __aenter__(self) -> Self:
        await self._connect()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _open_mapper(self, model: str, options: MapOptions) -> Mapper:
        self._mappers.add(mapper := await Mapper.open(await self._connect(), model, options))
        return mapper

    async def _producer(self) -> Producer:
        return Producer(cast(NatsBus, (await self._connect()).bus))

    async def _connect(self) -> Caller:
        async with self._connecting:
            if self._caller is None:
                bus = NatsBus(self._url, Pool())
                await bus.connect()
                self._caller = Caller(bus)
            return self._caller


class Client:
    """The blocking twin of `AsyncClient`. Threads may share one."""

    def __init__(self, nats_url: str | None = None) -> None:
        self._client = AsyncClient(nats_url)
        # Never a uvloop, which crashes an interpreter that ends around it.
        self._thread = LoopThread(asyncio.SelectorEventLoop(), "inferbus-client")
        self.jobs = Jobs(self._client._producer, self._thread)

    def infer(
        self,
        model: str,
        inputs: Mapping[str, ArrayLike],
        *,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
        request_id: str = "",
        timeout_s: float = DEFAULT_TIMEOUT_S,
        traceparent: str = "",
    ) -> dict[str, Array]:
        """Run a model and give its outputs by name, or raise `InferError`."""
        return self._thread.run(
            self._client.infer(
                model,
                inputs,
                outputs=outputs,
                version=version,
                parameters=parameters,
                request_id=request_id,
                timeout_s=timeout_s,
                traceparent=traceparent,
            )
        )

    def map(
        self,
        model: str,
        rows: Iterable[object],
        *,
        ordered: bool = True,
        outputs: Sequence[str] = (),
        version: int | None = None,
        parameters: Parameters | None = None,
        batch_size: int | None = None,
        background: bool = True,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        traceparent: str = "",
    ) -> Generator[RowResult, None, None]:
        """Run a model on each row, and yield a result for each: in order, or else as they come.

        A row maps input names to values without a batch dimension, or is the value of a model's only input. Rows are
        read as they are needed, and share requests. One that fails has an `error`, and the rest go on. One version
        answers them all. If that is replaced, or cannot be reached at first or later for `timeout_s`, this raises
        `InferError`.
        """
        trace = Trace.read(traceparent)
        options = MapOptions(ordered, outputs, version, parameters, batch_size, background, timeout_s, trace)
        return feed(self._thread.run(self._client._open_mapper(model, options)), rows, self._thread)

    def close(self) -> None:
        """Disconnect for good. Calls that are still waiting fail."""
        if self._thread.stop_after(self._shut_down()):
            self._thread.loop.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _shut_down(self) -> None:
        await self._client.close()
        # Other threads wait on these tasks, and would wait for ever on a stopped loop.
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            _, stuck = await asyncio.wait(others, timeout=1)
            for task in stuck:
                task.cancel()
            await asyncio.gather(*stuck, return_exceptions=True)


def _url_in_variables() -> str:
    """INFERBUS_NATS_CA_FILE and its kin go only with this URL, so that no secret reaches another server."""
    names = (name for name in os.environ if name.startswith("INFERBUS_NATS"))
    ours = {name.removeprefix("INFERBUS_").lower(): os.environ[name] for name in names}
    try:
        return nats_urls(ours["nats"], ours) if ours.get("nats") else ""
    except SetupError as error:
        raise invalid(str(error)) from None


def _local_cluster_url() -> str:
    if cluster := read_cluster_file():
        return cluster.nats
    raise InferError(
        Code.UNAVAILABLE, "no cluster runs on this machine; start `inferbus up`, pass a NATS URL, or set INFERBUS_NATS"
    )


def _to_tensor(name: str, value: ArrayLike) -> Tensor:
    array = np.asarray(value)
    if array.dtype.kind in "SU" and array is not value:
        array = np.asarray(value, object)  # fixed-width strings lose their trailing zero bytes
    return from_array(name, array)


def _to_own_array(tensor: Tensor) -> Array:
    """The caller may keep an array for ever, so it must not live in a worker's memory."""
    array = to_array(tensor)
    return array if isinstance(tensor.data, bytes) else array.copy()
