"""Gathers the IR functions of a step's sections, each traced in a module of its own, into one."""

import re
from collections.abc import Sequence

from torch.fx import Graph, GraphModule

from hotpass._lowering.layer_functions import Function, lower_alone
from hotpass._lowering.layer_graph import LayerGraph
from hotpass._lowering.pipeline import Compiler
from hotpass._step.repeats import NotRepeatable, RepeatedCall, Sizes

# A name or a number that counts within its own module, or else a string, which may hold anything.
_LOCAL = re.compile(
    r'(func @|call_forward\("|call_backward\(")(\w+)("?)'
    r'|(\bobject\(|\bpython\.|else "python\.)(\d+)("?)'
    r'|"(?:[^"\\\n]|\\.)*"'
)


class Functions:
    """All of a step's module but @main."""

    def __init__(self) -> None:
        self.objects: list[object] = []
        self._declarations: dict[str, str] = {}
        self._texts: list[str] = []
        self._prefixes: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._texts)

    def lines(self) -> list[str]:
        return [*self._declarations.values(), *self._texts]

    def include(self, module: str, objects: Sequence[object]) -> str:
        """Gives the prefix that the module's functions have from now on."""
        declarations, keyword, rest = module.partition("func @")
        for line in filter(None, declarations.splitlines()):
            self._declarations.setdefault(line.split()[1], line)
        text = keyword + rest
        if text in self._prefixes and not objects:
            return self._prefixes[text]
        prefix, first = f"section{len(self._texts)}_", len(self.objects)

        def rename(found: re.Match[str]) -> str:
            if found[5]:
                return f"{found[4]}{first + int(found[5])}{found[6]}"
            if found[2]:
                model, is_repeated, _ = found[2].partition("_call_")
                return f"{found[1]}{model if is_repeated else prefix + model}{found[3]}"
            return found[0]

        if text:
            self._texts.append(_LOCAL.sub(rename, text))
        self.objects += objects
        self._prefixes[text] = prefix
        return prefix


class RepeatedModels:
    """Traces each model that a graph calls several times, once for all sections."""

    def __init__(self, graph: GraphModule, compiler: Compiler, functions: Functions) -> None:
        calls = [n.target for n in graph.graph.nodes if isinstance(n.target, RepeatedCall)]
        self._calls = calls
        self._functions: dict[LayerGraph, tuple[str, Function]] = {}
        for first in dict.fromkeys(call.first for call in calls):
            module = compiler.new_module()
            if (function := lower_alone(first, "model", module)) is None:
                raise NotRepeatable("its model cannot be a function of its own")
            prefix = functions.include(module.text(), module.objects)
            self._functions[first] = f"{prefix}model", function

    def hide_in(self, section: Graph) -> None:
        """Keeps AOTAutograd from tracing the models again."""
        for number, node in enumerate(section.nodes):
            call = node.target
            if isinstance(call, LayerGraph) and call in self._functions:
                call = RepeatedCall(call, Sizes([], {}))
            if isinstance(call, RepeatedCall):
                name, function = self._functions[call.first]
                if any(len(node.args[k].users) > 1 for k in function.written):
                    raise NotRepeatable("it uses a buffer that its model writes into")
                if call.sizes.differ and any(
                    map(function.views.covers, range(len(call.first.outputs)))
                ):
                    raise NotRepeatable("its model returns views, and its micro-batches differ")
                node.target = call.calling(function, f"{name}_call_{number}")

    def check_sizes(self) -> None:
        """AOTAutograd has added guards on the sizes of the first calls."""
        if not all(call.sizes.take_over_guards() for call in self._calls):
            raise NotRepeatable("its micro-batches take different branches")
