"""Gives an output that its graph also uses, such as a hidden state, its whole gradient.

To autograd a graph is one node, so an output gets only the gradient from its uses outside. That is
all that backward needs. A hook, `retain_grad` or `autograd.grad` needs the uses inside too. So the
node takes over the hooks of such outputs, and when one of these three asks for a gradient that is
incomplete, the backward pass runs the graph again in eager. A step with none of them runs no more
than the compiled backward.

The node also takes over the hooks of outputs that are made before a weight is used: see
`later_weights.py`.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import GradientEdge

from hotpass._runtime.deferred import call_with_deferred
from hotpass._runtime.eager_rerun import CANNOT_REPEAT, EagerPass
from hotpass._runtime.later_weights import LaterWeights

Hook = Callable[[torch.Tensor], torch.Tensor | None]
Repeat = Callable[..., EagerPass | None]  # `Rerun.repeat`, with its function


class _Output(NamedTuple):
    """An output that other outputs are computed from, or that is made before a weight is used."""

    position: int  # among the graph's outputs
    slot: int  # among the node's, that its outside gradient arrives at
    is_view: bool  # if so the slot is its base's, or -1 for a view of an input
    dependents: tuple[int, ...]  # the slots of the outputs that are computed from it
    precedes_weights: bool


class OutputUses:
    """For each output of a graph that needs a gradient, the outputs that are computed from it.

    They come in the order in which they are made. The `early` ones precede a weight's first use.
    """

    def __init__(self, dependents: Mapping[int, Sequence[int]], early: Collection[int]) -> None:
        self._dependents, self._early = dependents, early
        self._layout: tuple[list[_Output], list[int]] | None = None  # the same for each call

    def watch(self, node: Any, outputs: Sequence[Any], repeat: Repeat | None = None) -> None:
        """Takes the autograd node of a call, and the outputs as the user gets them."""
        if self._layout is None:
            self._layout = self._find_slots(node, outputs)
        node.intermediates = intermediates = Intermediates(node, *self._layout, outputs, repeat)
        node._register_hook_dict = intermediates.take_hooks  # called for a tensor's first hook

    def _find_slots(self, node: Any, outputs: Sequence[Any]) -> tuple[list[_Output], list[int]]:
        owners = {i: outputs[i] for i in self._dependents if outputs[i].grad_fn is not None}
        views = {i for i, x in owners.items() if x.grad_fn is not node and x._base is not None}
        owners.update({i: owners[i]._base for i in views})
        slots = {i: x.output_nr for i, x in owners.items() if x.grad_fn is node}
        used: dict[object, _Output] = {}
        for i in owners:
            dependents = tuple(slots[k] for k in self._dependents[i] if k in slots)
            is_early = i in self._early and i in slots
            if is_early or (dependents and (i in slots or i in views)):  # the others are inputs
                output = _Output(i, slots.get(i, -1), i in views, dependents, is_early)
                used.setdefault(id(outputs[i]), output)
        return list(used.values()), sorted(set(slots.values()))


class Intermediates:
    """Such outputs of one call. It is held by their node, so it holds them weakly."""

    def __init__(
        self,
        node: Any,
        used: list[_Output],
        slots: list[int],
        outputs: Sequence[Any],
        repeat: Repeat | None,
    ) -> None:
        self.slots = slots  # of the node, that gradients arrive at
        self.repeat = repeat
        self._node = weakref.ref(node)
        self._running: _Backward | None = None
        self._used = used
        self._tensors = [weakref.ref(outputs[output.position]) for output in used]
        self.hooks: dict[_Output, Mapping[int, Hook]] = {}
        self.asked: set[_Output] = set()  # by the `autograd.grad` that is running
        self.totals: dict[_Output, torch.Tensor] = {}  # the answers to it
        # The same values in eager runs that second derivatives flow through.
        self.copies: dict[_Output, list[torch.Tensor]] = {}
        for output in used:
            if output.is_view:
                view = outputs[output.position]
                view._backward_hooks = _ViewHooks(view, self, output)

    @torch.compiler.disable
    def take_hooks(self, tensor: torch.Tensor) -> None:
        node: Any = tensor.grad_fn
        if (output := self.find(tensor)) is not None:
            self.hooks[output] = tensor._backward_hooks  # type: ignore[assignment]
        else:
            tensor._backward_hooks = _Hooks()
            type(node)._register_hook_dict(node, tensor)

    def find(self, target: torch.Tensor | GradientEdge) -> _Output | None:
        for output, tensor in zip(self._used, self._tensors, strict=True):
            is_edge = isinstance(target, GradientEdge) and not output.is_view
            if tensor() is target or (is_edge and target.output_nr == output.slot):
                return output
        return None

    def backward(self, tangents: list[Any], *, to_inputs: bool = True) -> list[Any] | None:
        """Runs the hooks. Gives the inputs' gradients if that took an eager pass.

        Otherwise the compiled backward is due, with `tangents` as the hooks have left them. Without
        `to_inputs`, it goes only as far as the outputs that were asked for.
        """
        pairs = zip(self._used, self._tensors, strict=True)
        retained = {o: x for o, ref in pairs if (x := ref()) is not None and x.retains_grad}
        if not (retained or self.hooks or self.asked or torch.is_grad_enabled()):
            return None
        work = self._running = _Backward(self, tangents, self._node() if to_inputs else None)
        outside: dict[_Output, Any] = {o: None if o.is_view else tangents[o.slot] for o in retained}
        try:
            gradients = work.run([*retained, *self.asked], self._used)
        finally:
            self._running = None
        for output, tensor in retained.items():  # autograd has added the outside part
            if (total := work.totals.get(output)) is not None:
                rest = total if outside[output] is None else total - outside[output]
                tensor.grad = rest.clone() if tensor.grad is None else tensor.grad + rest
        self.totals = {o: total for o, total in work.totals.items() if o in self.asked}
        self.asked = set()
        return gradients

    def in_order(self, output: _Output, hook: Hook) -> Hook:
        """Wraps a hook, so that it finds the weights' gradients as it would in eager."""
        call = weakref.ref(self)

        def ordered(gradient: torch.Tensor) -> torch.Tensor | None:
            if (this := call()) is None:
                return hook(gradient)
            # Autograd itself calls a view's hooks, before the node has its tangents.
            work = this._running or _Backward(this, None, this._node())
            return work.call_in_order(output, hook, gradient)

        return ordered if output.precedes_weights else hook

    def note_copies(self, eager: EagerPass) -> None:
        for output in self._used:
            if (copy := eager.outputs[output.position]).requires_grad:
                self.copies.setdefault(output, []).append(copy)
                if hooks := self.hooks.get(output):
                    copy.register_hook(functools.partial(_apply, hooks.values()))


class _Backward:
    """One backward pass through a call, in which something may look at these outputs."""

    def __init__(self, call: Intermediates, tangents: Any, node: Any) -> None:
        """`node` is None if the pass ends before the inputs."""
        self.totals: dict[_Output, torch.Tensor] = {}  # after the hooks
        self._call, self._tangents = call, tangents
        self._hooks = {
            o: collections.deque(h if o.is_view else call.in_order(o, h) for h in hooks.values())
            for o, hooks in call.hooks.items()
        }
        self._weights = None if node is None else LaterWeights(node)
        self._incomplete: list[_Output] = []
        self._complete: list[_Output] = []  # whose hooks are still to run
        self._eager: EagerPass | None = None

    def run(self, needed: list[_Output], used: list[_Output]) -> list[Any] | None:
        tangents, weights = self._tangents, self._weights
        watched = [o for o in reversed(used) if o in needed or o in self._hooks]
        for output in watched:
            if any(tangents[k] is not None for k in output.dependents):
                self._incomplete.append(output)
            elif not output.is_view:
                self._complete.append(output)
        if not set(needed).isdisjoint(self._incomplete):
            self._eager_pass()
        elif torch.is_grad_enabled():
            self._eager = self._repeat()
        for output in watched:
            if output in self._incomplete:
                self._offer_to_hooks(output)
            self._hook_tangent(output)
        if (eager := self._eager) is None:
            return None
        targets = eager.inputs if weights else [eager.outputs[o.position] for o in needed]
        # A hook that is still to come may need a pass of its own.
        is_last = not any(o.precedes_weights and self._hooks.get(o) for o in self._incomplete)
        with eager.hooked({o.position: self._hook_for(o) for o in self._incomplete}):
            gradients = eager.gradients(targets, tangents, is_last=is_last)
        for position in weights.accumulated if weights else ():
            gradients[position] = None
        if torch.is_grad_enabled():
            self._call.note_copies(eager)
        return gradients

    def call_in_order(self, output: _Output, hook: Hook, gradient: Any) -> Any:
        if (weights := self._weights) is None:
            return hook(gradient)

        def accumulate(read: Any) -> None:
            eager = self._eager_pass()
            positions = weights.find(eager, output.position)
            gradients = self._gradients_down_to(output, [eager.inputs[k] for k in positions])
            weights.accumulate(positions, gradients, read)

        if weights.have_hooks():
            accumulate(None)
        return weights.call(hook, gradient, on_read=accumulate)

    def _hook_tangent(self, output: _Output) -> None:
        """Runs the hooks of an output whose tangent is its whole gradient, once."""
        if output in self._complete:
            self._complete.remove(output)
            total = _apply(self._hooks.get(output, ()), self._tangents[output.slot])
            self._tangents[output.slot] = self.totals[output] = total

    def _offer_to_hooks(self, output: _Output) -> None:
        """Calls the hooks until one reads its gradient. FSDP's, for one, never do."""
        hooks = self._hooks.get(output)
        if (
            output.is_view
            and hooks
            and (output.slot < 0 or self._tangents[output.slot] is not None)
        ):
            # Autograd calls them with the outside part, and that cannot be joined to the rest.
            while hooks:
                call_with_deferred(hooks.popleft(), _refuse_view)
        while hooks and self._eager is None:
            compute = functools.partial(self._gradient_of, output)
            if (total := call_with_deferred(hooks.popleft(), compute)) is not None:
                self._eager_pass()
                self.totals[output] = _apply(hooks, total)

    def _gradient_of(self, output: _Output) -> torch.Tensor:
        target = self._eager_pass().outputs[output.position]
        (gradient,) = self._gradients_down_to(output, [target])
        return torch.zeros_like(target) if gradient is None else gradient

    def _gradients_down_to(self, output: _Output, targets: list[Any]) -> list[Any]:
        """Through the hooks of the outputs that are made after this one."""
        eager = self._eager_pass()
        for other in list(self._complete):
            if eager.time_of(other.position) > eager.time_of(output.position):
                self._hook_tangent(other)
        with eager.hooked({o.position: self._hook_for(o) for o in self._incomplete if o != output}):
            return eager.gradients(targets, self._tangents, is_last=False)

    def _hook_for(self, output: _Output) -> Hook:
        """The eager pass may come by twice, and the user's hooks run once."""

        def hook(gradient: torch.Tensor) -> torch.Tensor:
            if output not in self.totals:
                self.totals[output] = _apply(self._hooks.get(output, ()), gradient)
            return self.totals[output]

        return hook

    def _repeat(self) -> EagerPass | None:
        if self._call.repeat is None or self._tangents is None:
            return None
        # A hook may update the weights after its output, and the next pass goes by those again.
        may_update = any(output.precedes_weights for output in self._hooks)
        return self._call.repeat(self._tangents, copies_weights=may_update)

    def _eager_pass(self) -> EagerPass:
        self._eager = self._eager or self._repeat()
        if self._eager is None:
            raise RuntimeError(
                "A hook, retain_grad or autograd.grad asks for the gradient of a tensor that a "
                "compiled graph both returns and uses, or a hook on an output must run after some "
                "weights have their gradients. Hotpass computes those by running the graph "
                f"again, and {CANNOT_REPEAT}"
            )
        return self._eager


def _apply(hooks: Any, gradient: Any) -> Any:
    for hook in list(hooks) if gradient is not None else ():
        if (result := hook(gradient)) is not None:
            gradient = result
    return gradient


def _refuse_view() -> torch.Tensor:
    raise RuntimeError(
        "A hook reads the gradient of a view that a compiled graph both returns and uses, and "
        "Hotpass cannot add up its uses. Register the hook inside the compiled function, or run "
        "this pass under torch.compiler.set_stance('force_eager')."
    )


class _Hooks(collections.OrderedDict[int, Hook]):
    """Autograd calls the hooks of all of a node's outputs, with None for those that are unused."""

    def __setitem__(self, key: int, hook: Hook) -> None:
        def if_used(gradient: torch.Tensor | None) -> torch.Tensor | None:
            return None if gradient is None else hook(gradient)

        super().__setitem__(key, functools.update_wrapper(if_used, hook, updated=()))


class _ViewHooks(_Hooks):
    """A view has a node of torch's, so this is in place before its first hook comes."""

    def __init__(self, view: torch.Tensor, call: Intermediates, output: _Output) -> None:
        self._call, self._output = weakref.ref(call), output
        self._pending = [(weakref.ref(view), view._version)]

    @torch.compiler.disable
    def __setitem__(self, key: int, hook: Hook) -> None:
        call = self._call()
        super().__setitem__(key, hook if call is None else call.in_order(self._output, hook))
        while self._pending:
            get_view, version = self._pending.pop()
            view: Any = get_view()
            view.grad_fn._register_hook_dict(view)
            if view._version == version and call is not None:
                call.hooks[self._output] = self
