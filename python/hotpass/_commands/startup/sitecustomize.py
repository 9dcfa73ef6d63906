"""Python runs this first in each process that a script under `hotpass run` starts."""

import importlib.machinery
import importlib.util
import os
import sys


def _run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        module = sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _join() -> None:
    try:
        from hotpass._commands.job import join_parent
    except ImportError:  # a Python from another environment
        return
    join_parent()


_run_the_hidden_one()
_join()
