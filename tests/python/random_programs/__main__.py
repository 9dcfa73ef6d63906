"""Checks the programs of a range of seeds, and prints each fault with a minimal program."""

import argparse
import os
import sys
import tempfile

from emulation import Emulator

from hotpass._runtime import kernels

from .checker import difference, shrink, through_aot
from .generator import generate


def main():
    parser = argparse.ArgumentParser(prog="python -m random_programs", description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="how many programs to check")
    parser.add_argument("--statements", type=int, default=14, help="the length of each")
    parser.add_argument("--no-shrink", action="store_true", help="print faults as they are found")
    parser.add_argument("--emulate-cuda", action="store_true", help="run CUDA kernels on the CPU")
    args = parser.parse_args()
    if args.emulate_cuda:
        emulator = Emulator()
        kernels.toolchain = lambda device: emulator
    faults = inherited = 0
    for seed in range(args.first, args.first + args.count):
        print(f"seed {seed}", end="\r", file=sys.stderr, flush=True)
        program = generate(seed, args.statements)
        found = difference(program)
        if found and difference(program, through_aot):
            inherited += 1
            print(f"seed {seed} also differs with aot_eager: {found.splitlines()[0]}", flush=True)
        elif found:
            faults += 1
            if not args.no_shrink:
                program = shrink(program)
                found = difference(program)
            print(f"seed {seed}: {found}\n{program}\n", flush=True)
    print(f"{args.count} programs: {faults} faults, and {inherited} that aot_eager shares")
    return faults != 0


with tempfile.TemporaryDirectory() as cache:
    os.environ.update(HOTPASS_STRICT="1", HOTPASS_VERIFY="1", HOTPASS_CACHE_DIR=cache)
    sys.exit(main())
