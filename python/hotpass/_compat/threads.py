"""Lets a thread compile and then end, on a CUDA build of torch with no GPU.

There, tracing registers a fake CUDA device for the whole process. Torch 2.11 keeps it in the
storage of the first thread that traced, and crashes in the next trace after that thread has ended.
"""

import functools
import threading

import torch


@functools.cache
def register_fake_device() -> None:
    """Does so from a thread that lasts as long as the process."""
    register = getattr(torch._C, "_ensureCUDADeviceGuardSet", None)
    if register is None or torch.cuda.is_available():
        return
    if threading.current_thread() is threading.main_thread():
        register()
        return

    def keep() -> None:
        register()
        done.set()
        threading.Event().wait()

    done = threading.Event()
    threading.Thread(target=keep, name="hotpass", daemon=True).start()
    done.wait()
