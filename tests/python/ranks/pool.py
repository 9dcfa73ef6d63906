"""Processes in one Gloo group, which stay for the next test since starting them takes seconds."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT = 240  # seconds
long = pytest.mark.skipif("HOTPASS_TEST_LONG" not in os.environ, reason="in make test-ranks")
_context = multiprocessing.get_context("forkserver")
_preloaded = []


def preload(*modules):
    """Has the process that all ranks are forked from import these."""
    _preloaded.extend(modules)
    _context.set_forkserver_preload(_preloaded)


preload("hotpass._distributed.api", "hotpass._capture.frames", "torch.distributed.fsdp", "pytest")
preload("torch._functorch.aot_autograd")


def _serve(rank, count, folder, environment, pipe):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timeout=timeout, rank=rank, world_size=count
    )
    while True:
        function, args = pipe.recv()
        torch.manual_seed(0)
        try:
            pipe.send((True, function(*args)))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Pool:
    def __init__(self):
        self._processes, self._pipes, self._folder = [], [], None

    def run(self, count, function, *args, may_die=None):
        """What `function` returns on each of `count` ranks. It must be importable."""
        if len(self._processes) != count:
            self._start(count)
        for pipe in self._pipes:
            pipe.send((function, args))
        results = {}
        while len(results) < count:
            waiting = [pipe for pipe in self._pipes if pipe not in results]
            answering = multiprocessing.connection.wait(waiting, TIMEOUT)
            if not answering:
                self._fail("the ranks hang")
            for pipe in answering:
                try:
                    succeeded, results[pipe] = pipe.recv()
                except EOFError:
                    succeeded, results[pipe] = self._pipes.index(pipe) == may_die, "it died"
                if not succeeded:
                    self._fail(f"rank {self._pipes.index(pipe)} of {count}: {results[pipe]}")
        return [results[pipe] for pipe in self._pipes]

    def stop(self):
        for process in self._processes:
            process.kill()
            process.join()
        if self._folder is not None:
            self._folder.cleanup()
        self._processes, self._pipes, self._folder = [], [], None

    def _fail(self, message):
        self.stop()
        pytest.fail(message, pytrace=False)

    def _start(self, count):
        self.stop()
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(count):
            ours, theirs = _context.Pipe()
            args = (rank, count, self._folder.name, dict(os.environ), theirs)
            self._processes.append(_context.Process(target=_serve, args=args, daemon=True))
            self._processes[-1].start()
            theirs.close()
            self._pipes.append(ours)


@pytest.fixture(scope="module")
def pool():
    made = Pool()
    yield made
    made.stop()
