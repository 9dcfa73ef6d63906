"""An IR module under construction."""

from dataclasses import dataclass, field

import sympy
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_unbacked_symbols

from hotpass._lowering.claims import Order
from hotpass._ops.expected_sizes import expected_sizes


@dataclass
class Module:
    """Functions, with the symbols and Python objects that they refer to."""

    shape_env: ShapeEnv
    executors: Order = None
    float8: bool = False
    functions: list[str] = field(default_factory=list)
    objects: list[object] = field(default_factory=list)
    fresh_symbols: int = 0
    _declarations: dict[str, str] = field(default_factory=dict)

    def text(self) -> str:
        return "\n".join([*self._declarations.values(), *self.functions])

    def add_object(self, value: object) -> int:
        self.objects.append(value)
        return len(self.objects) - 1

    def declare(self, symbol: sympy.Symbol, *, is_size: bool = False) -> str:
        """Declares one of torch's symbols and returns its name."""
        name: str = symbol.name
        if name in self._declarations:
            return name
        if has_free_unbacked_symbols(symbol):
            # Its range in torch includes facts that the graph has yet to check.
            facts = " min 0" if is_size else ""
            if expected := expected_sizes(self.shape_env, {}).get(name):
                facts += f" hint {expected}"
        else:
            lower = self.shape_env.var_to_range[symbol].lower
            facts = f" min {lower}" if lower.is_Integer else ""
            facts += f" hint {self.shape_env.backed_var_to_val[symbol]}"
        self._declarations[name] = f"symbol {name}{facts}"
        return name

    def fresh_symbol(self) -> str:
        """Declares a symbol about which nothing is known."""
        name = f"n{self.fresh_symbols}"
        self.fresh_symbols += 1
        self._declarations[name] = f"symbol {name}"
        return name
