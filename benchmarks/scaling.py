"""How the core's compile time grows with the graph. It needs no GPU, and compiles no kernel."""

import argparse
import time
from collections.abc import Callable

from hotpass import _core

X = "f32[rows, 64]{64, 1}@cuda:0"
W = "f32[64, 64]{64, 1}@cuda:0"
WT = "f32[64, 64]{1, 64}@cuda:0"


def joint(parameters: list[str], body: list[str], output: str, gradients: list[str]) -> str:
    return "\n".join(
        [
            "symbol rows min 2 hint 4096",
            f"func @main({', '.join(parameters)}) tangents(%d0: {X}) {{",
            *body,
            f"return ({output}) gradients ({', '.join(gradients)})",
            "}",
        ]
    )


def chain(nodes: int) -> str:
    """One pointwise operator after another, forward and backward."""
    n = nodes // 2
    body = [f"%x{k + 1}: {X} = aten.tanh.default(%x{k})" for k in range(n)]
    body += [
        f"%d{k + 1}: {X} = aten.tanh_backward.default(%d{k}, %x{n - k}) backward" for k in range(n)
    ]
    return joint([f"%x0: {X}"], body, f"%x{n}", [f"%d{n}"])


def layers(nodes: int) -> str:
    """Residual layers of a matmul and a softmax, forward and backward."""
    n = nodes // 7
    body = []
    for k in range(n):
        body += [
            f"%h{k}: {X} = aten.mm.default(%x{k}, %w)",
            f"%s{k}: {X} = aten._softmax.default(%h{k}, 1, false)",
            f"%x{k + 1}: {X} = aten.add.Tensor(%x{k}, %s{k}, 1)",
        ]
    for k in range(n):
        softmax = f"aten._softmax_backward_data.default(%d{k}, %s{n - 1 - k}, 1, dtype(f32))"
        body += [
            f"%ds{k}: {X} = {softmax} backward",
            f"%t{k}: {WT} = aten.t.default(%w) backward",
            f"%dh{k}: {X} = aten.mm.default(%ds{k}, %t{k}) backward",
            f"%d{k + 1}: {X} = aten.add.Tensor(%d{k}, %dh{k}, 1) backward",
        ]
    return joint([f"%x0: {X}", f"%w: {W}"], body, f"%x{n}", [f"%d{n}", "none"])


def wide(nodes: int) -> str:
    """Many inputs, each with a gradient, that meet in one sum."""
    n = nodes // 4
    body = [f"%s0: {X} = aten.neg.default(%x0)"]
    for k in range(n):
        body += [
            f"%y{k}: {X} = aten.tanh.default(%x{k})",
            f"%s{k + 1}: {X} = aten.add.Tensor(%s{k}, %y{k}, 1)",
        ]
    body += [f"%g{k}: {X} = aten.tanh_backward.default(%d0, %y{k}) backward" for k in range(n)]
    return joint([f"%x{k}: {X}" for k in range(n)], body, f"%s{n}", [f"%g{k}" for k in range(n)])


SHAPES: dict[str, Callable[[int], str]] = {"chain": chain, "layers": layers, "wide": wide}


def seconds(text: str) -> tuple[float, float]:
    """The processor time to optimise and partition, and to fuse and generate both halves."""
    options = _core.Options({0: _core.Target(cuda=True, capability=90, processors=132)})
    start = time.process_time()
    compilation = _core.Compilation(text, options)
    middle = time.process_time()
    compilation.forward()
    compilation.backward([False])
    return middle - start, time.process_time() - middle


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, nargs="+", default=[1000, 10_000, 100_000])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    args = parser.parse_args()
    print(f"{'shape':8}{'nodes':>8}{'passes, s':>12}{'kernels, s':>12}{'µs a node':>12}")
    for name in args.shapes:
        for nodes in args.nodes:
            passes, kernels = seconds(SHAPES[name](nodes))
            each = (passes + kernels) / nodes * 1e6
            print(f"{name:8}{nodes:8}{passes:12.2f}{kernels:12.2f}{each:12.0f}", flush=True)


if __name__ == "__main__":
    main()
