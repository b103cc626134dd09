"""Prints the chat model's answer as it is written. Ctrl-C cancels it."""

import argparse
import queue
import sys

import numpy as np
import tritonclient.grpc as grpcclient


def stream(url, prompt, max_tokens):
    """Yield the pieces of an answer. Closing the generator cancels the request."""
    inputs = [
        grpcclient.InferInput("text_input", [1], "BYTES").set_data_from_numpy(np.array([prompt], object)),
        grpcclient.InferInput("max_tokens", [1], "INT32").set_data_from_numpy(np.array([max_tokens], np.int32)),
    ]
    responses = queue.SimpleQueue()
    with grpcclient.InferenceServerClient(url) as client:
        client.start_stream(lambda result, error: responses.put((result, error)))
        try:
            client.async_stream_infer("chat", inputs, enable_empty_final_response=True)
            while True:
                result, error = responses.get()
                if error is not None:
                    raise error
                if (text := result.as_numpy("text_output")) is not None:
                    yield text.item().decode()
                if result.get_response().parameters["triton_final_response"].bool_param:
                    return
        finally:
            client.stop_stream(cancel_requests=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt")
    parser.add_argument("--url", default="127.0.0.1:8001", help="the server's gRPC address")
    parser.add_argument("--max-tokens", type=int, default=128)
    flags = parser.parse_args()
    try:
        for text in stream(flags.url, flags.prompt, flags.max_tokens):
            print(text, end="", flush=True)
    except grpcclient.InferenceServerException as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
    print()


if __name__ == "__main__":
    main()
