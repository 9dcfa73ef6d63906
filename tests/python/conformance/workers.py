"""Processes that run checks. One that crashes or hangs is replaced."""

import faulthandler
import gc
import importlib
import multiprocessing
import queue
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

_SECONDS_TO_HANG = 600


class Workers:
    def __init__(self, suite, count):
        self._suite = suite
        self._threads = ThreadPoolExecutor(count)
        self._idle = queue.LifoQueue()
        for _ in range(count):
            self._idle.put(_process())

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().shutdown()

    def names(self, device):
        return self._call("names", device)

    def check(self, names, *settings):
        """Yields each name with its result."""
        return self._threads.map(lambda name: (name, self._check(name, *settings)), names)

    def _check(self, *args):
        try:
            return self._call("check", *args)
        except Exception as error:
            return {"passed": 0, "excused": 0, "failures": [repr(error)], "calls": []}

    def _call(self, function, *args):
        process = self._idle.get()
        try:
            return process.submit(_run, self._suite, function, *args).result()
        except Exception:
            process.shutdown()  # It is dead, or its GPU may be unusable.
            process = _process()
            raise
        finally:
            self._idle.put(process)


def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _run(suite, function, *args):
    faulthandler.enable()
    faulthandler.dump_traceback_later(_SECONDS_TO_HANG, exit=True)
    module = importlib.import_module(f"conformance.{suite}")
    if not gc.get_freeze_count():
        gc.freeze()  # Or every collection would look through all of torch's test data.
    try:
        return getattr(module, function)(*args)
    finally:
        faulthandler.cancel_dump_traceback_later()
