"""Passes each request on to the model that `target` names, from wherever `from` says. It may be decoupled."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def initialize(self, args):
        self.pool, self.queue = ThreadPoolExecutor(1), SimpleQueue()
        self.engine, self.engine_queue, self.unanswered = None, SimpleQueue(), []
        self.pool.submit(int).result()
        threading.Thread(target=self.serve_queue, daemon=True).start()

    def serve_queue(self):
        while True:
            self.taken = self.queue.get()
            threading.Thread(target=self.answer_taken).start()

    def answer_taken(self):
        answer(*self.taken)

    def run_engine(self):
        while True:
            request, orders = self.engine_queue.get()
            self.unanswered.append((request, call_for(request, orders).exec()))
            while self.unanswered and not orders.get("hold"):
                respond(*self.unanswered.pop())

    async def execute(self, requests):
        for request in requests:
            orders = json.loads(request.parameters())
            match orders.get("from"):
                case "thread":
                    threading.Thread(target=answer, args=(request, orders)).start()
                case "pool":
                    await asyncio.wrap_future(self.pool.submit(answer, request, orders))
                case "queue":
                    self.queue.put((request, orders))
                case "engine":  # one thread, which the first request starts
                    if self.engine is None:
                        self.engine = threading.Thread(target=self.run_engine, daemon=True)
                        self.engine.start()
                    self.engine_queue.put((request, orders))
                case "task":
                    respond(request, await asyncio.create_task(call_later(request, orders)))
                case _:
                    answer(request, orders)


async def call_later(request, orders):
    return await call_for(request, orders).async_exec()


def answer(request, orders):
    response = call_for(request, orders).exec()
    if "report" in orders:
        again = call_for(request, orders | {"gate": orders["report"] + ".open"}).exec()
        codes = [each.error().code() if each.has_error() else 0 for each in (response, again)]
        Path(orders["report"]).write_text(json.dumps(codes))
    respond(request, response)


def respond(request, response):
    request.get_response_sender().send(response, pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)


def call_for(request, orders):
    return pb_utils.InferenceRequest(
        model_name=orders["target"],
        inputs=request.inputs()[:1],
        correlation_id=orders.get("session", 0),
        flags=orders.get("flags", 0),
        parameters={key: value for key, value in orders.items() if key in ("do", "gate")}
        | ({"inferbus.tenant": orders["claim"]} if "claim" in orders else {}),
        trace=request.trace() if orders.get("named") else None,
    )
