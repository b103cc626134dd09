"""A client's CUDA memory, in a process of its own. It prints a handle, then obeys lines of `write` and `read`."""

import os
import sys

import cupy
import numpy as np

SIZE = 2**21


def main(fake_memory):
    if fake_memory:
        memory = np.memmap(fake_memory, np.uint8, "w+", shape=SIZE)
        handle = f"/proc/{os.getpid()}/fd/{os.open(fake_memory, os.O_RDWR)}".encode().ljust(64, b"\0")
    else:
        allocation = cupy.cuda.Memory(SIZE)
        memory = cupy.ndarray(SIZE, np.uint8, cupy.cuda.MemoryPointer(allocation, 0))
        handle = cupy.cuda.runtime.ipcGetMemHandle(allocation.ptr)
    print(handle.hex(), flush=True)
    for line in sys.stdin:
        action, start, argument = line.split()
        if action == "write":
            data = np.frombuffer(bytes.fromhex(argument), np.uint8)
            memory[int(start) :][: len(data)] = data if fake_memory else cupy.asarray(data)
            argument = len(data)
        print(memory[int(start) :][: int(argument)].tobytes().hex(), flush=True)  # which waits for the write


if __name__ == "__main__":
    main(sys.argv[1])
