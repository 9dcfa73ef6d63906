"""A random program as data, and what can be observed of one run of it."""

import zlib
from dataclasses import dataclass

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int | str, ...]  # a string names a size that changes from run to run
    dtype: torch.dtype
    layout: str = "dense"  # or "reversed", "strided", "offset"
    requires_grad: bool = False

    def make(self, sizes):
        shape = [sizes.get(size, size) for size in self.shape]
        values = small_values(self.name, shape, self.dtype)
        if not shape or self.layout == "dense":
            return values.requires_grad_(self.requires_grad)
        if self.layout == "reversed":
            tensor = values.new_empty(shape[::-1]).permute(*reversed(range(len(shape))))
        elif self.layout == "strided":
            tensor = values.new_zeros(*shape[:-1], 2 * shape[-1] + 1)[..., 1::2]
        else:
            tensor = values.new_zeros(values.numel() + 3)[3:].view(shape)
        return tensor.copy_(values).detach().requires_grad_(self.requires_grad)


@dataclass(frozen=True)
class Statement:
    name: str
    code: str  # an expression
    exact: bool  # whether every right way of computing it gives the same bits


@dataclass(frozen=True)
class Program:
    inputs: tuple[Input, ...]
    statements: tuple[Statement, ...]
    outputs: tuple[str, ...]
    used: frozenset[str]  # the outputs that get a gradient
    runs: tuple[dict[str, int], ...]  # the named sizes of each run
    dynamic: bool | None

    def source(self):
        lines = [f"def program({', '.join(i.name for i in self.inputs)}):"]
        lines += [f"    {statement.name} = {statement.code}" for statement in self.statements]
        return "\n".join([*lines, f"    return [{', '.join(self.outputs)}]"])

    def __str__(self):
        notes = [*self.inputs, f"{self.runs}, dynamic={self.dynamic}, used={sorted(self.used)}"]
        return "\n".join([*(f"# {note}" for note in notes), self.source()])

    def function(self):
        scope = {"torch": torch, "F": F, "__name__": __name__}
        exec(self.source(), scope)
        return scope["program"]

    def run(self, function, sizes):
        """Every tensor that a caller can see after forward and backward, by name."""
        inputs = {i.name: i.make(sizes) for i in self.inputs}
        outputs = dict(zip(self.outputs, function(*inputs.values()), strict=True))
        roots = {n: o for n, o in outputs.items() if n in self.used and o.requires_grad}
        if roots:
            tangents = [small_values(f"d{n}", o.shape, o.dtype) for n, o in roots.items()]
            torch.autograd.backward(list(roots.values()), tangents)
        gradients = {f"{n}.grad": i.grad for n, i in inputs.items() if i.requires_grad}
        return inputs | outputs | gradients


def small_values(seed, shape, dtype):
    """Halves or small integers, so that sums and products of a few are exact in any order."""
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    values = torch.randint(-4, 5, tuple(shape), generator=generator)
    if dtype == torch.bool:
        return values > 0
    return (values / 2 if dtype.is_floating_point else values).to(dtype)
