"""Calls a model straight over NATS. First run: inferbus up --model-repository examples/models"""

import numpy as np

import inferbus

with inferbus.Client() as client:
    print(client.infer("scaled_total", {"values": np.array([[1, 2, 3]], np.float32)}))
