"""Storage offsets as the IR counts them: from the start of a parameter, not of its storage.

Dynamo does not guard on where an input starts, so one compiled graph has to serve every offset.
"""

import operator
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from hotpass._lowering.importer.calls import leaves
from hotpass._lowering.importer.examples import expression_of, has_tensor_type

aten = torch.ops.aten

_TAKE_OFFSET_LAST = (
    aten.as_strided.default,
    aten.as_strided_copy.default,
    aten.as_strided_scatter.default,
)


class Offsets:
    def __init__(self) -> None:
        # By the id of an example tensor, the byte at which its parameter starts, unless that is 0.
        self._origins: dict[int, Any] = {}

    def of(self, tensor: torch.Tensor) -> Any:
        return self._relative(tensor.storage_offset(), tensor)

    def add_parameter(self, tensor: torch.Tensor) -> None:
        if (offset := expression_of(tensor.storage_offset())) != 0:
            self._origins[id(tensor)] = offset * tensor.itemsize

    def follow(self, node: Node, operands: list[Any], *, aliases: bool) -> None:
        """Notes the results that are views of the first operand, or copies of its whole storage.

        An offset among the operands is made relative too.
        """
        if not (self._origins and operands and isinstance(operands[0], Node)):
            return
        source, value = operands[0].meta.get("val"), node.meta.get("val")
        if node.target is operator.getitem and source is not None:
            source = source[operands[1]]
        for result in filter(has_tensor_type, leaves(value)):
            if aliases or expression_of(result.storage_offset()) != 0:
                self._inherit(result, source)
        if node.target in _TAKE_OFFSET_LAST and (offset := operands[-1]) is not None:
            offset = offset.meta["val"] if isinstance(offset, Node) else offset
            operands[-1] = self._relative(offset, source)

    def follow_writes(self, node: Node, written: Sequence[Node]) -> None:
        """Notes that the last results of `node` are the new values of `written`."""
        results = list(leaves(node.meta.get("val")))
        for old, new in zip(reversed(written), reversed(results), strict=False):
            self._inherit(new, old.meta["val"])

    def _inherit(self, tensor: Any, source: Any) -> None:
        if id(source) in self._origins:
            self._origins[id(tensor)] = self._origins[id(source)]

    def _relative(self, offset: Any, tensor: Any) -> Any:
        origin = self._origins.get(id(tensor))
        if origin is None:
            return offset
        return sympy.expand(expression_of(offset) - origin / tensor.itemsize)
