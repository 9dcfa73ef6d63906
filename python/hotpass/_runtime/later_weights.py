"""Shows a hook on an output of a graph the gradients that eager has accumulated before it.

In eager, the weights of the layers after a hidden state get their gradients before the hook on that
state runs. A graph's weights get theirs after all its outputs' hooks. The difference shows if such
a hook reads a `.grad`, or if the weights have hooks too. Only then are those gradients taken from
an eager pass and accumulated early.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hotpass._runtime import backward_pass
from hotpass._runtime.backward_pass import BackwardPass
from hotpass._runtime.eager_rerun import EagerPass
from hotpass._support.ranks import has_process_group

_READ_GRAD = torch.Tensor.grad.__get__  # type: ignore[union-attr]


class LaterWeights:
    """The leaves among the inputs of a graph's node that still wait for it, in the running pass."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self._accumulates = torch.autograd._is_checkpoint_valid()  # into all leaves
        self.accumulated: list[int] = []

    @functools.cached_property
    def _pass(self) -> Any:
        return BackwardPass.through(self._node)

    @functools.cached_property
    def _waiting(self) -> dict[int, Any]:
        """Their accumulators, by position. One that an earlier node uses too waits for that."""
        return {
            position: target
            for position, target in backward_pass.accumulators_of(self._node).items()
            if self._pass is not None
            and self._pass.first_uses[target].time == self._node._sequence_nr()
        }

    def have_hooks(self) -> bool:
        """Ranks must agree on the order, though only one of them may have a hook."""
        return not has_process_group() and any(map(_has_own_hooks, self._waiting.values()))

    def call(
        self, hook: Callable[[Any], Any], gradient: Any, on_read: Callable[[Any], None]
    ) -> Any:
        """Calls the hook, and `on_read(weight)` before it reads the `.grad` of one that waits."""

        def notice(tensor: torch.Tensor) -> None:
            if any(target.variable is tensor for target in self._waiting.values()):
                on_read(tensor)

        with _NoticingGrad(notice):
            return hook(gradient)

    def find(self, eager: EagerPass, output: int) -> list[int]:
        """The inputs that only operators after this output use, from the last to the first."""
        outputs = [x for x in eager.outputs if torch.is_tensor(x)]
        uses = backward_pass.first_uses(backward_pass.edges_behind(outputs))
        made = eager.time_of(output)
        later = {
            k: (-use.time, use.argument)
            for k in self._waiting
            if (use := uses.get(eager.inputs[k].grad_fn)) and use.time > made
        }
        return sorted(later, key=later.__getitem__)

    def accumulate(self, positions: Sequence[int], gradients: Sequence[Any], read: Any) -> None:
        """`read` is the weight whose `.grad` is about to be read, if there is one."""
        for position, gradient in zip(positions, gradients, strict=True):
            if gradient is None or (target := self._waiting.get(position)) is None:
                continue
            if self._can_run_early(target):
                del self._waiting[position]
                self.accumulated.append(position)
                target.variable.backward(gradient, create_graph=torch.is_grad_enabled())
                self._pass.silence(target)
            elif target.variable is read or (self.have_hooks() and _has_own_hooks(target)):
                raise RuntimeError(
                    "A hook on an output of a compiled graph should run after a weight of that "
                    "graph has its gradient. Hotpass cannot accumulate that early in a process "
                    "group, under autograd.grad or backward(inputs=...), for a weight with a "
                    "multi-grad hook, or for one that is used again after the graph. Run this "
                    "pass under torch.compiler.set_stance('force_eager')."
                )

    def _can_run_early(self, target: Any) -> bool:
        """The engine runs it again with None, which hooks in C++, such as DDP's, would notice."""
        return (
            self._accumulates
            and self._pass.is_only_edge_to(target)
            and not has_process_group()
            and not any(map(backward_pass.takes_none, backward_pass.hooks_of(target)))
        )


def _has_own_hooks(accumulator: Any) -> bool:
    return not all(map(backward_pass.takes_none, backward_pass.hooks_of(accumulator)))


class _NoticingGrad(TorchFunctionMode):
    def __init__(self, notice: Callable[[torch.Tensor], None]) -> None:
        super().__init__()
        self._notice = notice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == _READ_GRAD:
            self._notice(args[0])
        return func(*args, **(kwargs or {}))
