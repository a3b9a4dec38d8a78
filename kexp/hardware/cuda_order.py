"""The order in which CUDA numbers this machine's cards. Run as a program, it prints their UUIDs in that order."""

import ctypes
import os
import subprocess
import sys
from functools import cache


@cache
def fastest_first() -> tuple[str, ...]:
    """Each card's UUID, or none if the driver cannot be asked. NVIDIA does not publish how it ranks them.

    Another process asks, since a process that has started CUDA can neither fork nor choose its card any more.
    """
    environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    done = subprocess.run([sys.executable, "-I", __file__], env=environment, capture_output=True, text=True)
    return tuple(done.stdout.split())


if __name__ == "__main__":
    from uuid import UUID

    cuda, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
    cuda.cuInit(0)
    cuda.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        cuda.cuDeviceGetUuid(uuid, ordinal)
        sys.stdout.write(f"GPU-{UUID(bytes=uuid.raw)}\n")
