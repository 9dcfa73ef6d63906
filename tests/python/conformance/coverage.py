"""Counts the ATen operators that have a rule, and names those of Core ATen that have none."""

import torch

from hotpass import _core
from hotpass._lowering.importer.operators import ERASED


def operators():
    """The overloads that can reach the compiler: functional, and not taken apart by torch."""
    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        if namespace != "aten":
            continue
        packet, _, overload = rest.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
        composite = operator.has_kernel_for_dispatch_key(
            torch._C.DispatchKey.CompositeImplicitAutograd
        )
        if not (operator._schema.is_mutable or composite or operator in ERASED):
            yield operator


def core_operators():
    return [operator for operator in operators() if torch.Tag.core in operator.tags]


def without_rule(operators):
    return sorted(str(operator) for operator in operators if not _core.has_rule(str(operator)))


if __name__ == "__main__":
    for title, group in (("ATen", list(operators())), ("Core ATen", core_operators())):
        left = without_rule(group)
        print(f"{title}: {len(group) - len(left)} operators have a rule, {len(left)} have none.")
    print(*left, sep="\n")
