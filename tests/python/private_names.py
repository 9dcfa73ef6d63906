"""Finds the private names of torch's that the package's source uses, and the feature of each."""

import ast
import collections
import functools
import textwrap
from pathlib import Path

import torch

import hotpass
from hotpass._compat.table import COMPILER, FEATURES

PACKAGE = Path(hotpass.__file__).parent


@functools.cache
def sources():
    """The syntax tree of each module, by its name inside the package."""
    return {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): (
            ast.parse(path.read_text())
        )
        for path in PACKAGE.rglob("*.py")
    }


def is_private(name):
    parts = name.split(".")
    return "experimental" in parts or any(p.startswith("_") and not p.endswith("__") for p in parts)


def imported(nodes):
    """The full name behind each name that an import binds."""
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from ((a.asname or a.name, f"{node.module}.{a.name}") for a in node.names)
        elif isinstance(node, ast.Import):
            yield from ((a.asname or a.name, a.name) for a in node.names)


def names_in(tree):
    """Imported names, and the attributes that are reached from them without a call."""
    bound = {"torch": "torch"} | dict(imported(ast.walk(tree)))
    found = set(bound.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            root, *path = ast.unparse(node).split(".")
            if root in bound and all(map(str.isidentifier, path)):
                found.add(".".join([bound[root], *path]))
    return private_among(found)


def private_among(names):
    # A missing operator fails only the graph that needs it, and ours are not torch's.
    kept = {n for n in names if n.startswith("torch.") and not n.startswith("torch.ops.")}
    return set(filter(is_private, kept))


def always_loaded():
    """The modules that compiling imports, whichever features are off."""
    pending = ["_api", "_backend", *COMPILER.modules]
    pending += [patch.extension.partition(":")[0] for patch in COMPILER.patches]
    seen = set()
    while pending:
        if (module := pending.pop()) in sources() and module not in seen:
            seen.add(module)
            for _, name in imported(sources()[module].body):
                name = name.removeprefix("hotpass.")
                pending += [name, name.rpartition(".")[0], module.rpartition(".")[0]]
    return seen


def needed():
    """The names that each feature's code uses."""
    names, essential = {feature: set() for feature in FEATURES}, always_loaded()
    for module, tree in sources().items():
        owners = [f for f in FEATURES if any(f"{module}.".startswith(f"{m}.") for m in f.modules)]
        names[owners[-1] if owners and module not in essential else COMPILER] |= names_in(tree)
    return names


def listed(feature):
    """What a row covers: its names, and the modules and classes on the way to them."""
    paths = [name.rstrip("?").replace(":", ".").split(".") for name in feature.names()]
    return {".".join(path[:end]) for path in paths for end in range(1, len(path) + 1)}


def as_rows(names):
    """The lines of a `uses` that covers `names`."""
    by_module = collections.defaultdict(list)
    for name in sorted(names):
        if not any(other.startswith(f"{name}.") for other in names):
            module = module_of(name)
            by_module[module].append(name[len(module) + 1 :])
    return "".join(
        f"    {module}: {line}\n"
        for module, rest in sorted(by_module.items())
        for line in textwrap.wrap(" ".join(rest), 94 - len(module), break_long_words=False)
    )


def module_of(name):
    folder, parts = Path(torch.__file__).parent.parent, name.split(".")
    for end in range(len(parts) - 1, 1, -1):
        path = folder.joinpath(*parts[:end])
        if (path / "__init__.py").exists() or path.with_suffix(".py").exists():
            return ".".join(parts[:end])
    return "torch"
