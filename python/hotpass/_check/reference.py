"""Eager's values for the nodes of an ATen graph, and how far from them a result may be.

The tolerance is eager's own error, measured against a run in float64.
"""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch._prims_common import clone_preserve_strides
from torch.fx import Graph, Interpreter, Node
from torch.fx.node import map_aggregate, map_arg

from hotpass._check.eager_ops import IMPLEMENTATIONS

_TIMES_EAGER_ERROR = 4
_ROUNDINGS = 16  # allowed on top of that, for where eager happens to be exact


class Reference:
    def __init__(self, graph: Graph, inputs: Sequence[Any], wanted: Collection[Node]) -> None:
        self._eager = _Run(graph, wanted).values(inputs)
        self._exact = _WideRun(graph, wanted).values(inputs)

    def difference(self, node: Node, got: Any) -> str | None:
        """How `got` differs from the value of `node`, if rounding does not account for it."""
        eager, exact = self._eager[node], self._exact[node]
        if not isinstance(eager, torch.Tensor):
            return None
        if not isinstance(got, torch.Tensor) or (got.shape, got.dtype) != (
            eager.shape,
            eager.dtype,
        ):
            return f"it is not a tensor of {eager.dtype} with the shape {tuple(eager.shape)}"
        if exact.shape != eager.shape:  # the size depends on data, and so on rounding
            exact = eager
        if eager.is_complex():
            got, eager, exact = (torch.view_as_real(x.resolve_conj()) for x in (got, eager, exact))
        compare = _float_difference if eager.is_floating_point() else _integer_difference
        return compare(got, eager, exact)


def copies(values: Sequence[Any]) -> list[Any]:
    """Copies of the tensors among `values`, with their strides, for a graph to write into."""
    return [clone_preserve_strides(x.detach()) if torch.is_tensor(x) else x for x in values]


def _integer_difference(got: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> str | None:
    wrong = int(((got != eager) & (got != exact)).sum())
    allowed = _TIMES_EAGER_ERROR * int((eager != exact).sum())
    return f"{wrong} of its {got.numel()} elements differ" if wrong > allowed else None


def _float_difference(got: torch.Tensor, eager: torch.Tensor, exact: torch.Tensor) -> str | None:
    finite = eager.isfinite() & exact.isfinite()
    if (finite & ~got.isfinite()).any():
        return "it has NaNs or infinities where eager has none"
    if (eager.isnan() & exact.isnan() & ~got.isnan()).any():
        return "it has numbers where eager has NaNs"
    rounding = torch.finfo(eager.dtype).eps
    got, eager, exact = (x[finite].double() for x in (got, eager, exact))
    error, eager_error = float((got - exact).norm()), float((eager - exact).norm())
    if error <= _TIMES_EAGER_ERROR * eager_error + _ROUNDINGS * rounding * float(exact.norm()):
        return None
    return f"its error is {error:.3g}, where eager's is {eager_error:.3g}"


class _Run(Interpreter):
    """Runs a graph in eager, and keeps the values of some of its nodes."""

    def __init__(self, graph: Graph, wanted: Collection[Node]) -> None:
        super().__init__(graph.owning_module, graph=graph)  # type: ignore[arg-type]
        self._values = dict.fromkeys(wanted)

    def values(self, inputs: Sequence[Any]) -> dict[Node, Any]:
        self.run(*copies(inputs), enable_io_processing=False)
        return self._values

    def run_node(self, n: Node) -> Any:
        value = self._compute(n)
        if n in self._values:
            self._values[n] = value
        return value

    def _compute(self, node: Node) -> Any:
        return super().run_node(node)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return IMPLEMENTATIONS.get(str(target), target)(*args, **kwargs)


class _WideRun(_Run):
    """The same in float64, wherever an operator has a kernel for it."""

    def _compute(self, node: Node) -> Any:
        target: Any = node.target
        if node.op != "call_function":
            return super()._compute(node)
        reads_bits = target is torch.ops.aten.view.dtype
        if isinstance(target, OpOverload) and not (target._schema.is_mutable or reads_bits):
            args, kwargs = map_aggregate(self.fetch_args_kwargs_from_env(node), _widen)
            with contextlib.suppress(RuntimeError):
                return self.call_function(target, args, kwargs)
        args, kwargs = map_arg((node.args, node.kwargs), self._as_traced)
        return self.call_function(target, args, kwargs)

    def _as_traced(self, node: Node) -> Any:
        value, example = self.env[node], node.meta.get("val")
        is_tensor = isinstance(value, torch.Tensor) and isinstance(example, torch.Tensor)
        return value.to(example.dtype) if is_tensor else value  # type: ignore[union-attr]


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.double()
    return torch.float64 if isinstance(value, torch.dtype) and value.is_floating_point else value
