"""Lets a layer function return views of its results, such as the two halves of a joined sequence.

The function gives their base, and its caller takes the views again, so that AOTAutograd knows which
tensors share memory.
"""

from collections.abc import Sequence
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.fx.node import map_arg

from hotpass._lowering.core import Traced
from hotpass._runtime.autograd_node import Layout

_Step = tuple[Any, Any, Any]  # an operator, its arguments after the tensor, and its keywords


class ReturnedViews:
    def __init__(self, traced: Traced, layout: Layout) -> None:
        inputs = len(traced.graph.find_nodes(op="placeholder")) - len(layout.differentiable)
        self._count = layout.outputs - layout.hidden
        self._chains: dict[int, tuple[int, list[_Step]]] = {}  # by output: its base, and the way
        for view in layout.views:
            base = view.base - inputs
            steps = _steps(traced.outputs[base], traced.outputs[view.output]) if base >= 0 else None
            if steps is not None and view.requires_grad:
                self._chains[view.output] = base, steps
        self.are_understood = len(self._chains) == len(layout.views)

    def covers(self, output: int) -> bool:
        return output in self._chains

    def return_bases(self, traced: Traced) -> None:
        """Puts its base in the place of each view among the function's outputs."""
        if self._chains:
            outputs = traced.outputs
            for output, (base, _) in self._chains.items():
                outputs[output] = outputs[base]
            traced.graph.output_node().args = (outputs,)

    def take(self, results: Sequence[Any]) -> list[Any]:
        """The layer's outputs, from the function's."""
        outputs = list(results[: self._count])
        for output, (base, steps) in self._chains.items():
            outputs[output] = results[base]
            for operator, args, kwargs in steps:
                outputs[output] = operator(outputs[output], *args, **kwargs)
        return outputs


def _steps(base: Node, view: Any) -> list[_Step] | None:
    steps: list[_Step] = []
    while view is not base:
        if not (isinstance(view, Node) and view.args):
            return None
        args, kwargs = map_arg((view.args[1:], view.kwargs), lambda node: node.meta["val"])
        if has_free_unbacked_symbols([node.meta["val"] for node in view.all_input_nodes[1:]]):
            return None
        steps.insert(0, (view.target, args, kwargs))
        view = view.args[0]
    return steps
