"""Serves the demo's repository for as long as it takes to ask it one question."""

import argparse
import os
import shlex
import sys
from pathlib import Path

import numpy as np

from inferbus.protocol.arrays import Array
from inferbus_cli.commands.demo.repository import HUB_MODEL, MODEL, OfflineError, build_pretrained, build_toy
from inferbus_cli.http_client import ModelEndpoint, Server
from inferbus_cli.launch.own_server import own_server

OTHER_SENTENCES = (
    "A cat is sleeping in the sun.",
    "The recipe needs two eggs and some flour.",
    "Shares fell sharply after the earnings report.",
    "Our servers could not keep up with the traffic.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sentence", nargs="?", default="The kitten dozed on a sunny windowsill.")


def run(flags: argparse.Namespace) -> None:
    sentence: str = flags.sentence
    try:
        repository, described = build_pretrained(), f"the pretrained model {HUB_MODEL}"
    except OfflineError as error:
        print(f"Offline: cannot download {HUB_MODEL} from Hugging Face ({error}).")
        repository, described = build_toy(), "a bundled toy model, which compares spelling and not meaning"
    print(f"Serving {described}.", flush=True)
    with own_server("HTTP", [f"--model-repository={repository}"], print) as url:
        embedding, *others = _embed(url, [os.fsencode(sentence).decode(errors="replace"), *OTHER_SENTENCES])
    print(f"sentence   {sentence!r}")
    print(f"embedding  [{', '.join(f'{value:.4f}' for value in embedding[:5])}, ...] ({len(embedding)} numbers)")
    print("\nsimilarity to other sentences")
    for score, other in sorted(zip(np.dot(others, embedding), OTHER_SENTENCES, strict=True), reverse=True):
        print(f"  {score:5.2f}  {other}")
    print(f"\nTo keep it running:  {_command()} serve --model-repository {shlex.quote(str(repository))}")
    print(f"and to call it:      {_command()} infer {MODEL} text='Hello there'")


def _embed(url: str, texts: list[str]) -> Array:
    request = {"inputs": [{"name": "text", "datatype": "BYTES", "shape": [len(texts), 1], "data": texts}]}
    (output,) = ModelEndpoint(Server(url), MODEL).infer(request)["outputs"]
    return np.reshape(output["data"], output["shape"])


def _command() -> str:
    """How the user can call inferbus, which `make demo` does not put on the PATH."""
    script = Path(sys.executable).with_name("inferbus")
    on_path = str(script.parent) in os.environ.get("PATH", "").split(os.pathsep)
    return "inferbus" if on_path or not script.exists() else shlex.quote(str(script))
