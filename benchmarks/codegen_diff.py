#!/usr/bin/env python3
"""Diffs the plans and the generated code of the race's jobs between two builds. It needs no GPU.

    codegen_diff.py main                      main against the installed Hotpass
    codegen_diff.py HEAD~1 HEAD --ignore-names --jobs six,field
    codegen_diff.py ../old-tree . --ir build/ir

A build is a commit, which is built once and kept, or a tree whose python/hotpass holds a built
core. Each job is traced to IR at its real size and compiled for a CPU and for an H100. Only the
tracing is approximate: it runs on the CPU, under the CPU's rules for autocast. A job that does not
trace as one graph there cannot be compared.

Each build traces for itself, so changes to the front end show too. With --ir, both compile the same
files, which compares the cores alone and is much quicker the second time.

The exit status is 0 if nothing differs, 1 if something does, and 2 if a build or a job failed.
"""

import argparse
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from race import GROUPS, parse_workloads
from record import ROOT

TARGETS = ("cpu", "cuda")
_HEADING = re.compile(r"^=== (\w+): (\w+)$", re.MULTILINE)  # `hotpass opt` puts it over a kernel
_WORD = re.compile(r"\w+")


class BuildError(Exception):
    pass


@dataclass(frozen=True)
class Build:
    packages: Path  # the folder that holds `hotpass`
    core: Path

    def run(self, action: str, paths: Iterable[Path]) -> bool:
        worker = Path(__file__).with_name("codegen.py")
        return subprocess.call([sys.executable, worker, action, self.packages, *paths]) == 0


def find_build(name: str | None, work: Path) -> Build:
    if name is None:
        package, core = map(importlib.util.find_spec, ("hotpass", "hotpass._core"))
        return Build(Path(package.origin).parents[1], Path(core.origin))
    tree = Path(name).resolve() if Path(name).is_dir() else build_commit(name, work)
    for core in tree.glob("python/hotpass/_core*.so"):
        return Build(tree / "python", core)
    raise BuildError(f"{name} has no built core in python/hotpass")


def build_commit(name: str, work: Path) -> Path:
    def run(*command: str | Path) -> str:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
        if done.returncode:
            raise BuildError(f"could not build {name}:\n{done.stdout[-2000:]}{done.stderr}")
        return done.stdout.strip()

    commit = run("git", "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
    tree = work / "commits" / commit
    if not any(tree.glob("python/hotpass/_core*.so")):
        print(f"building {name}, which takes a few minutes", file=sys.stderr)
        tree.mkdir(parents=True, exist_ok=True)
        run("git", "archive", "--output", tree / "tree.tar", commit)
        run("tar", "-xf", tree / "tree.tar", "-C", tree)
        settings = ["CMAKE_UNITY_BUILD=ON", "CMAKE_CXX_FLAGS_RELEASE=-O0"]  # the quickest build
        settings.append(f"Python_EXECUTABLE={sys.executable}")
        run("cmake", "-G", "Ninja", "-S", tree, "-B", tree / "build", *(f"-D{s}" for s in settings))
        run("cmake", "--build", tree / "build", "--target", "_core")
        run("cmake", "--install", tree / "build", "--prefix", tree / "python")
    return tree


def generate(build: Build, files: Sequence[Path], work: Path) -> tuple[Path, bool]:
    """Gives the folder with the plans and the code, and whether every job compiled."""
    if missing := [file for file in files if not file.exists()]:
        files[0].parent.mkdir(parents=True, exist_ok=True)
        build.run("capture", missing)
    present = [file for file in files if file.exists()]
    digest = hashlib.sha256(build.core.read_bytes())
    for file in present:
        digest.update(file.name.encode() + file.read_bytes())
    folder = work / "generated" / digest.hexdigest()[:16]
    done = folder / "done"
    if not done.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if build.run("emit", [folder, *present]):
            done.touch()
    return folder, done.exists() and len(present) == len(files)


def split_kernels(code: str) -> dict[tuple[str, str], str]:
    """The source of each kernel, by its program (forward or backward) and its name."""
    _, *parts = _HEADING.split(code)
    return {(parts[i], parts[i + 1]): parts[i + 2].strip() + "\n" for i in range(0, len(parts), 3)}


def lay_out(plan: str, code: str, ignore_names: bool) -> dict[str, str]:
    """One job's files by name: its plan, and a file for each kernel.

    To ignore names, kernels are numbered in the order in which the plan first launches them. Those
    that the plan does not name follow, in the order of their text.
    """
    kernels = split_kernels(code)
    names: dict[str, str] = {}
    if ignore_names:
        text = {name: source.replace(name, "") for (_, name), source in kernels.items()}
        launched = [word for word in _WORD.findall(plan) if word in text]
        for name in (*launched, *sorted(text, key=text.__getitem__)):
            names.setdefault(name, f"kernel_{len(names):03}")

    def renamed(text: str) -> str:
        return _WORD.sub(lambda word: names.get(word[0], word[0]), text) if names else text

    files = {f"{half}-{renamed(name)}": renamed(text) for (half, name), text in kernels.items()}
    return {"plan": renamed(plan)} | files


def write_side(generated: Path, side: Path, ignore_names: bool) -> None:
    for plan in generated.glob("*.plan"):
        code = plan.with_suffix(".code").read_text(encoding="utf-8")
        (side / plan.stem).mkdir(parents=True)
        for name, text in lay_out(plan.read_text(encoding="utf-8"), code, ignore_names).items():
            (side / plan.stem / f"{name}.txt").write_text(text, encoding="utf-8")


def compare(work: Path, jobs: Sequence[str]) -> bool:
    """Prints a line for each job and writes the whole diff. Says whether the sides are equal."""
    whole = ""
    for job in jobs:
        if not any((work / side / job).exists() for side in ("before", "after")):
            continue
        command = ["diff", "-ruN", f"before/{job}", f"after/{job}"]
        diff = subprocess.run(command, cwd=work, capture_output=True, encoding="utf-8").stdout
        changed = re.findall(r"^\+\+\+ after/\S+/(\S+)\.txt", diff, re.MULTILINE)
        plan = "differs" if "plan" in changed else "equal"
        kernels = len(list((work / "after" / job).glob("*-*.txt")))
        differing = sum(name != "plan" for name in changed)
        print(f"{job:16} plan {plan:8} {kernels:4} kernels, {differing} changed, added or removed")
        whole += diff
    (work / "codegen.diff").write_text(whole, encoding="utf-8")
    print(f"The diff is {work / 'codegen.diff'}" if whole else "No difference.")
    return not whole


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("before", help="a commit or a built tree")
    parser.add_argument("after", nargs="?", help="another one (default: the installed Hotpass)")
    parser.add_argument(
        "--jobs", type=parse_workloads, default="six,packed", help="default: six,packed"
    )
    parser.add_argument("--target", choices=TARGETS, help="default: both")
    parser.add_argument("--ignore-names", action="store_true", help="number the kernels instead")
    parser.add_argument("--ir", type=Path, help="a folder of IR; `before` traces what is missing")
    parser.add_argument(
        "--out", type=Path, default=ROOT / "build/codegen", help="default: build/codegen"
    )
    args = parser.parse_args()
    if unknown := set(args.jobs) - set(GROUPS["all"]):
        parser.error(f"unknown job {min(unknown)!r}")

    work, complete = args.out.resolve(), True
    jobs = [f"{job}.{t}" for job in args.jobs for t in TARGETS if args.target in (None, t)]
    for side, name in (("before", args.before), ("after", args.after)):
        try:
            build = find_build(name, work)
        except BuildError as error:
            parser.error(str(error))
        ir = args.ir or work / "ir" / side
        for stale in (work / side, work / "ir" / side):
            shutil.rmtree(stale, ignore_errors=True)
        generated, compiled = generate(build, [ir / f"{job}.ir" for job in jobs], work)
        write_side(generated, work / side, args.ignore_names)
        complete &= compiled
    is_equal = compare(work, jobs)
    return int(not is_equal) if complete else 2


if __name__ == "__main__":
    sys.exit(main())
