"""TensorFlow, on the CPU. As in Triton, both file formats run in a session."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from inferbus.protocol.arrays import DTYPES
from inferbus.system.errors import LoadError, invalid, quoted
from inferbus_workers.backends import completion
from inferbus_workers.backends.base import Arrays, Config, Item, ModelSpec
from inferbus_workers.backends.files import find_file
from inferbus_workers.backends.ignored import warn_of_ignored
from inferbus_workers.backends.joining import Joiner
from inferbus_workers.backends.tensorflow.graphs import Ports, keeps_state, load_graphdef, load_savedmodel
from inferbus_workers.backends.threads import PerInstance, default_pool

_DATATYPES = {tf.as_dtype(dtype): name for name, dtype in DTYPES.items()}
_IGNORED = {
    "TF_USE_PER_SESSION_THREADS": "every model has threads of its own",
    "MAX_SESSION_SHARE_COUNT": "instances share one session, unless the model keeps state",
}
_IGNORED_BY_GRAPHDEF = dict.fromkeys(("TF_GRAPH_TAG", "TF_SIGNATURE_DEF"), "only a SavedModel has tags and signatures")


class TensorFlowBackend:
    def __init__(self, spec: ModelSpec) -> None:
        self._file = spec.file
        self._is_savedmodel = Path(spec.file).is_dir()
        warn_of_ignored(spec, _IGNORED if self._is_savedmodel else _IGNORED | _IGNORED_BY_GRAPHDEF)
        self._spec = spec
        self._first = _, feeds, fetches = self._load()
        self._inputs = [self._declared(name, port) for name, port in feeds.items()]
        self._outputs = [self._declared(name, port) for name, port in fetches.items() if port.dtype in _DATATYPES]

    def complete_config(self, config: Config) -> Config:
        config["platform"] = "tensorflow_savedmodel" if self._is_savedmodel else "tensorflow_graphdef"
        completion.require_ranks(config, self._inputs, self._outputs, self._file)
        return completion.complete(config, self._inputs, self._outputs)

    def start(self, config: Config) -> None:
        completion.check(config, self._inputs, self._outputs, self._file)
        self._joiner = Joiner(config, scalars=completion.scalars(self._inputs))
        lanes, (_, _, fetches) = self._spec.lanes, self._first
        apart = lanes > 1 and ("sequence_batching" in config or keeps_state(fetches))
        self._sessions = PerInstance(self._first, self._load, lanes if apart else 1)

    def execute(self, batch: Sequence[Item]) -> list[Arrays]:
        return self._joiner.execute(batch, self._run)

    def stop(self) -> None:
        for session, _, _ in self._sessions.copies:
            session.close()

    def _load(self) -> tuple[Any, Ports, Ports]:
        session = tf.compat.v1.Session(graph=tf.Graph(), config=_session_config(self._spec))
        with session.graph.as_default():
            feeds, fetches = (load_savedmodel if self._is_savedmodel else load_graphdef)(session, self._spec)
        _run_init_ops(session, self._spec)
        return session, feeds, fetches

    def _run(self, inputs: Arrays, wanted: list[str]) -> Arrays:
        session, feeds, fetches = self._sessions.mine()
        feed = {feeds[name].tensor: array for name, array in inputs.items()}
        try:
            values = session.run([fetches[name].tensor for name in wanted], feed)
        except tf.errors.InvalidArgumentError as error:
            # The session wraps the cause in a page of our own stack, which is of no use to a caller.
            cause = getattr(error.__context__, "message", error.message)
            raise invalid(f"the model refused the inputs {list(inputs)}: {cause}") from None
        except ValueError as error:  # a shape that the config allows and the graph does not
            raise invalid(f"the model refused the inputs {list(inputs)}: {error}") from None
        # A scalar string comes as bytes, whose trailing zeros NumPy's own string type would drop.
        arrays = (np.asarray(value, object if isinstance(value, bytes) else None) for value in values)
        return dict(zip(wanted, arrays, strict=True))

    def _declared(self, name: str, port: Any) -> completion.Declared:
        if port.dtype not in _DATATYPES:
            raise LoadError(
                f"{self._file}: input {quoted(name)} is a {port.dtype.name}, which no request can carry; "
                "export the model with an input of another type"
            )
        shape = None if port.shape.rank is None else [-1 if size is None else size for size in port.shape.as_list()]
        return completion.Declared(name, _DATATYPES[port.dtype], shape)


def _session_config(spec: ModelSpec) -> Any:
    # An operator either runs on its inter-op thread, or has that thread wait for the intra-op pool.
    inter = spec.whole_parameter("TF_NUM_INTER_THREADS", 0) or min(spec.lanes, spec.cores)
    intra = spec.whole_parameter("TF_NUM_INTRA_THREADS", 0) or default_pool(spec.cores, inter)
    return tf.compat.v1.ConfigProto(
        inter_op_parallelism_threads=inter,
        intra_op_parallelism_threads=intra,
        device_count={"GPU": 0},
        allow_soft_placement=True,  # a graph may name the GPU that it was trained on
    )


def _run_init_ops(session: Any, spec: ModelSpec) -> None:
    if not (filename := spec.parameter("TF_INIT_OPS_FILE")):
        return
    path = find_file(Path(spec.folder, str(spec.version)), filename) or find_file(Path(spec.folder), filename)
    if path is None:
        raise LoadError(f"TF_INIT_OPS_FILE is {quoted(filename)}; put that file in {spec.folder} or its version folder")
    try:
        session.run([session.graph.as_graph_element(name) for name in json.loads(path.read_bytes())["init_ops"]])
    except (OSError, ValueError, KeyError, TypeError, tf.errors.OpError) as error:
        raise LoadError(f'{path}: {error}; expected {{"init_ops": [...]}} with operations of {spec.file}') from None
