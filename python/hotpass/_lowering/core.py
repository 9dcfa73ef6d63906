"""Hands an ATen graph to the core."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Graph

from hotpass._core import Optimization
from hotpass._lowering.claims import Order
from hotpass._lowering.importer import Module, write_function
from hotpass._lowering.importer.calls import leaves
from hotpass._runtime.executable import Executable
from hotpass._support.ranks import has_process_group


class Fitting(Protocol):
    """Has a say in what a graph saves, before its code is generated."""

    def fit(self, executable: Executable) -> None: ...


@dataclass
class Traced:
    """An ATen graph. In a joint graph, the outputs after the first `returns` are gradients."""

    graph: Graph
    returns: int | None

    @property
    def outputs(self) -> list[Any]:
        return list(leaves(self.graph.output_node().args[0]))

    @property
    def gradients(self) -> list[Any]:
        return [] if self.returns is None else self.outputs[self.returns :]


def shape_env() -> Any:
    """What is known about the sizes in the frame that is being compiled."""
    fake_mode: Any = TracingContext.get().fake_mode
    return fake_mode.shape_env


def compile_main(module: Module, traced: Traced, fitting: Fitting | None = None) -> Executable:
    """Adds `traced` to `module` as its entry point, and compiles the module."""
    module.functions.append(write_function(module, "main", traced.graph, traced.returns))
    return build(module.text(), module.objects, fitting, module.executors, module.float8)


def build(
    text: str,
    objects: Sequence[object],
    fitting: Fitting | None = None,
    executors: Order = None,
    float8: bool = False,
) -> Executable:
    skipped = set()
    if executors is not None and "attention" not in executors:
        skipped.add(Optimization.WRITTEN_ATTENTION)
    if fitting is not None:  # each holds some buffers for longer
        skipped |= {
            Optimization.CROSS_LAYER_FUSION,
            Optimization.CUDA_GRAPHS,
            Optimization.RESERVATIONS,
        }
    elif has_process_group():
        skipped.add(Optimization.CROSS_LAYER_FUSION)  # collectives follow the order of the layers
    with unset_fake_temporarily(), torch._C._DisablePythonDispatcher():
        executable = Executable(text, objects, skipped, float8)
        if fitting is not None:
            fitting.fit(executable)
        executable.prepare()  # so that a failure comes while eager can still take over
    return executable
