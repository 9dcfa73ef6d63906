"""Keeps what AOTAutograd makes of a Dynamo graph on disk, for the next process.

Dynamo still runs on every start. It is what reads the user's code and values, so any change to them
gives another graph, and with it another key. A graph has a key only if all that it may call is
torch's own code.
"""

import contextlib
import functools
import hashlib
import pickle
import re
import sys
import types
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch._guards import TracingContext
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import GraphModule

from hotpass._compat.modes import Modes, backend_flags
from hotpass._lowering import eager_rng
from hotpass._lowering.core import shape_env
from hotpass._lowering.graph_tokens import tokens
from hotpass._lowering.importer.expressions import Formula
from hotpass._lowering.layer_graph import LayerGraph
from hotpass._lowering.stock_torch import describe_operators, is_stock
from hotpass._runtime.autograd_node import Layout
from hotpass._runtime.overlaps import storage_of
from hotpass._support import disk_cache
from hotpass._support.lines import line_of_node

_KIND = "trace"
_PACKAGE = Path(__file__).parents[1]
_HINT = re.compile(r"^(symbol (\w+).* hint )(\d+)$", re.MULTILINE)
_TRUSTED_NAMESPACES = ("aten", "prims", "hotpass")
_TRUSTED_HIGHER_ORDER = (
    "tag_activation_checkpoint",
    "autograd_function_apply",
    "scan",
    "while_loop",
)
_VALUES = (str, torch.dtype, torch.device, torch.layout, torch.memory_format, types.EllipsisType)


@dataclass(frozen=True)
class Trace:
    """A graph in the form that the core takes."""

    text: str
    objects: list[object]
    layout: Layout
    only_reads_inputs: bool
    float8: bool


class Entry(NamedTuple):
    trace: Trace
    conditions: list[Any]  # on the sizes, under which the trace holds


def read(key: str) -> Entry | None:
    data = disk_cache.load(_KIND, key)
    with unset_fake_temporarily():
        return pickle.loads(data) if data else None


class _Unkeyable(Exception):
    """The graph calls code that could change without the graph changing."""


class TraceCache:
    """The entry for one graph. Make it before the graph is traced any further."""

    def __init__(self, graph: GraphModule, *, float8: bool = False, enabled: bool = True) -> None:
        self._context = TracingContext.get()
        self._shapes = shape_env()
        self._known_guards = len(self._shapes.guards)
        self.key: str | None = None
        if not enabled or (operators := describe_operators()) is None:
            return
        with contextlib.suppress(_Unkeyable):
            settings = [*environment(), f"float8 {float8}"]
            text = "\n".join([*settings, *operators, *self._facts(), *_describe(graph, {})])
            self.key = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def load(self) -> Trace | None:
        """The stored trace, if it holds for the present sizes. Dynamo then guards on that."""
        entry = read(self.key) if self.key else None
        if entry is None:
            return None
        trace, conditions = entry
        sizes = self._shapes.backed_var_to_val
        if any(condition.xreplace(sizes) != sympy.true for condition in conditions):
            return None
        for condition in conditions:
            self._shapes.evaluate_expr(condition)
        if (text := _with_hints(trace.text, sizes)) != trace.text:
            trace = replace(trace, text=text)
            self._write(Entry(trace, conditions))
        return trace

    def store(self, trace: Trace) -> None:
        storable = (Formula, torch.Tensor, float, complex, torch.dtype)
        if self.key is None or self._context.guards_context.aotautograd_guards:
            return
        if all(type(entry) in storable for entry in trace.objects):
            conditions = [guard.expr for guard in self._shapes.guards[self._known_guards :]]
            self._write(Entry(trace, conditions))

    def _write(self, entry: Entry) -> None:
        assert self.key is not None
        with unset_fake_temporarily():
            disk_cache.store(_KIND, self.key, pickle.dumps(entry))

    def _facts(self) -> Iterator[str]:
        """What is already known about the sizes, and so needs no guard in the trace."""
        yield from (str(guard.expr) for guard in self._shapes.guards)
        for symbol, bounds in self._shapes.var_to_range.items():
            if not symbol.is_integer:
                raise _Unkeyable  # AOTAutograd may fix a float without a guard
            yield f"{symbol} in {bounds}"


def _with_hints(text: str, sizes: Mapping[sympy.Symbol, Any]) -> str:
    """Kernels are tuned for the hints. Those within a factor of 2 of this run's sizes stay, so that
    a restart on another batch finds its kernels in the cache."""
    now = {symbol.name: size for symbol, size in sizes.items()}
    stored = {name: int(hint) for _, name, hint in _HINT.findall(text)}
    if all(hint / 2 <= now.get(name, hint) <= hint * 2 for name, hint in stored.items()):
        return text
    return _HINT.sub(lambda found: f"{found[1]}{now.get(found[2], found[3])}", text)


def environment() -> Iterator[str]:
    """What a trace depends on, other than its graph."""
    yield f"{torch.__version__} {torch.version.git_version} {_front_end_version()}"
    yield f"{Modes.current()} {backend_flags()} {torch.get_default_device()}"
    yield f"cuda is {torch.cuda.current_device() if torch.cuda.is_initialized() else 0}"


@functools.cache
def _front_end_version() -> list[tuple[int, int]]:
    """Changes when the package's source is edited in place, which its version number does not."""
    files = (path.stat() for path in sorted(_PACKAGE.rglob("*.py")))
    return [(file.st_size, file.st_mtime_ns) for file in files]


def _describe(graph: GraphModule, layers: dict[LayerGraph, int]) -> Iterator[str]:
    inputs = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    yield from _describe_inputs(inputs)
    yield f"eager RNG {eager_rng.is_chosen(graph)}"
    for module in graph.modules():
        if isinstance(module, GraphModule):
            yield " ".join(str(line_of_node(node)) for node in module.graph.nodes)
            methods = {node.target for node in module.graph.nodes if node.op == "call_method"}
            if not all(is_stock(v) for name, v in vars(torch.Tensor).items() if name in methods):
                raise _Unkeyable
    for token in tokens(graph):
        if not isinstance(token, LayerGraph):
            yield _name(token)
            continue
        if token not in layers:
            layers[token] = len(layers)
            yield f"{token.modes} {token.flags}"
            yield from _describe(token.body, layers)
        yield f"layer {layers[token]}"


def _describe_inputs(inputs: Sequence[Any]) -> Iterator[str]:
    storages: dict[int, int] = {}
    for x in inputs:
        if isinstance(x, (torch.SymInt, float)):
            yield str(x)
        elif type(x) is torch._subclasses.FakeTensor and x.layout == torch.strided:
            storage = storages.setdefault(storage_of(x), len(storages))
            yield f"{x.dtype} {x.shape} {x.stride()} {x.storage_offset()} {storage}"
            yield f"{_device(x.device)} {x.requires_grad} {x.is_leaf} {x.is_conj()} {x.is_neg()}"
        else:
            raise _Unkeyable


@functools.cache
def _device(device: torch.device) -> str:
    return f"{device} {torch.cuda.get_device_name(device) if device.type == 'cuda' else ''}"


def _name(token: Any) -> str:
    """A name for a constant or a callee that means the same in every process."""
    if isinstance(token, _VALUES):
        return str(token)
    if isinstance(token, (OpOverload, OpOverloadPacket)):
        trusted = str(token).partition(".")[0] in _TRUSTED_NAMESPACES
    elif isinstance(token, HigherOrderOperator):
        trusted = token.name() in _TRUSTED_HIGHER_ORDER
    else:
        is_closure = isinstance(token, types.FunctionType) and not _is_global(token)
        trusted = is_stock(token) and not is_closure
    if not trusted:
        raise _Unkeyable
    if isinstance(token, (OpOverload, OpOverloadPacket, HigherOrderOperator)):
        return str(token)
    return f"{getattr(token, '__module__', '')}.{token.__qualname__}.{token.__name__}"


def _is_global(function: types.FunctionType) -> bool:
    """Whether a function is the one that its name stands for, and not a closure made on the fly."""
    module = sys.modules.get(function.__module__)
    return getattr(module, function.__name__, None) is function
