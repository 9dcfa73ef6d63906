"""Proves that a function is one that transformers has published, and not an edited copy of it.

Its name and its file prove nothing, since users edit and patch these functions. Its fingerprint
covers its syntax tree, its defaults and every global that it names, helpers included. Comments,
docstrings, annotations and decorators do not count, and neither does the version of Python.
"""

import ast
import builtins
import dis
import functools
import hashlib
import inspect
import linecache
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "kind", "ctx")


def fingerprint(function: types.FunctionType) -> str | None:
    """None if the source of the function or of a helper is not that of the code that runs."""
    words: list[str] = []
    for each in with_helpers(function):
        definition = _definition(each.__code__)
        if definition is None or each.__closure__:
            return None
        words += _spell(definition)
        words.append(repr((each.__defaults__, each.__kwdefaults__)))
        for name in _global_names(each.__code__):
            value = each.__globals__.get(name, vars(builtins).get(name))
            words.append(name if _is_helper(value, each) else _describe(value))
    return hashlib.sha256(" ".join(words).encode()).hexdigest()[:16]


def with_helpers(function: types.FunctionType) -> list[types.FunctionType]:
    """The function, and those of its module that it may call."""
    found = [function]
    for caller in found:
        for name in _global_names(caller.__code__):
            value = caller.__globals__.get(name)
            if isinstance(value, types.FunctionType) and _is_helper(value, caller):
                found += [] if value in found else [value]
    return found


def belongs_to(function: Any, package: str) -> bool:
    """Whether it is that package's code, under no decorators but the package's and torch's."""
    modules = [sys.modules.get(name) for name in (package, "torch")]
    own, torchs = (tuple(path + os.sep for path in getattr(m, "__path__", ())) for m in modules)
    while isinstance(function, types.FunctionType):
        file = function.__code__.co_filename
        if not hasattr(function, "__wrapped__"):
            return file.startswith(own)
        if not file.startswith(own + torchs):
            return False
        function = function.__wrapped__
    return False


def _is_helper(value: Any, caller: types.FunctionType) -> bool:
    return getattr(value, "__globals__", None) is caller.__globals__


def _describe(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):  # `functools.wraps` copies neither of these
        return f"{value.__globals__.get('__name__')}.{value.__code__.co_name}"
    named = value if inspect.isclass(value) or inspect.isbuiltin(value) else type(value)
    return f"{named.__module__}.{named.__qualname__}"


@functools.cache
def _global_names(code: types.CodeType) -> list[str]:
    names = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"}
    nested = (_global_names(c) for c in code.co_consts if isinstance(c, types.CodeType))
    return sorted(names.union(*nested))


def _definition(code: types.CodeType) -> ast.FunctionDef | None:
    """The top-level definition in the code's file that compiles to this very code."""
    statements = _statements("".join(linecache.getlines(code.co_filename)))
    # A method call on an imported name compiles differently, so the imports come along.
    imports = [s for s in statements if isinstance(s, (ast.Import, ast.ImportFrom))]
    for statement in statements:
        if isinstance(statement, ast.FunctionDef) and statement.name == code.co_name:
            module = ast.Module([*imports, statement], [])
            if code in compile(module, code.co_filename, "exec", dont_inherit=True).co_consts:
                return statement
    return None


@functools.lru_cache(maxsize=1)
def _statements(source: str) -> list[ast.stmt]:
    try:
        return ast.parse(source).body
    except SyntaxError:  # the file has changed since it was imported
        return []


def _spell(tree: Any) -> Iterator[str]:
    if isinstance(tree, list):
        for item in tree:
            is_docstring = isinstance(item, ast.Expr) and isinstance(item.value, ast.Constant)
            yield from () if is_docstring else _spell(item)
    elif isinstance(tree, ast.AST):
        yield f"({type(tree).__name__}"
        for field, value in ast.iter_fields(tree):
            if field not in _IGNORED_FIELDS and value is not None and value != []:
                yield field
                yield from _spell(value)
        yield ")"
    else:
        yield repr(tree)
