"""Proves that a function is one that a library has published, and not an edited copy of it.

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
from collections.abc import Iterable, Iterator
from typing import Any

_IGNORED_FIELDS = ("annotation", "returns", "decorator_list", "type_comment", "kind", "ctx")


def fingerprint(function: types.FunctionType) -> str | None:
    """None if the source of the function or of a helper is not that of the code that runs."""
    words: list[str] = []
    for each in with_helpers(function):
        definition = definition_of(each.__code__)
        if definition is None or each.__closure__:
            return None
        words += _spell(definition)
        words.append(repr((each.__defaults__, each.__kwdefaults__)))
        for name in _global_names(each.__code__):
            value = each.__globals__.get(name, vars(builtins).get(name))
            words.append(name if _is_helper(value, each) else _describe(value))
    return _digest(words)


def fingerprint_of_syntax(statements: list[ast.stmt]) -> str:
    """For a part of a function. It says nothing about what the names in it stand for."""
    return _digest(_spell(statements))


def fingerprint_of_module(module: types.ModuleType) -> str | None:
    """None if one of its functions or methods is not the one in its file."""
    file = module.__file__ or ""
    statements = _statements("".join(linecache.getlines(file)))
    compiled = compile(ast.Module(statements, []), file, "exec", dont_inherit=True)
    for path in functions_of(module):
        function: Any = module
        for name in path:
            function = getattr(function, name, None)
        code = getattr(getattr(function, "fn", function), "__code__", None)  # Triton keeps it there
        if code is None or code.co_name != path[-1] or not _holds(compiled, code):
            return None
    return fingerprint_of_syntax(statements)


def functions_of(module: types.ModuleType) -> Iterator[tuple[str, ...]]:
    """The names that lead to each function and method that the module's file defines."""
    for statement in _statements("".join(linecache.getlines(module.__file__ or ""))):
        if isinstance(statement, ast.FunctionDef):
            yield (statement.name,)
        elif isinstance(statement, ast.ClassDef):
            methods = (m for m in statement.body if isinstance(m, ast.FunctionDef))
            yield from ((statement.name, method.name) for method in methods)


def _digest(words: Iterable[str]) -> str:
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
    while isinstance(function, types.FunctionType):
        code = function.__code__
        if not hasattr(function, "__wrapped__"):
            return is_in(code, package)
        if not (is_in(code, package) or is_in(code, "torch")):
            return False
        function = function.__wrapped__
    return False


def is_in(code: types.CodeType, package: str) -> bool:
    folders = getattr(sys.modules.get(package), "__path__", ())
    return code.co_filename.startswith(tuple(folder + os.sep for folder in folders))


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


def definition_of(code: types.CodeType) -> ast.FunctionDef | None:
    """The top-level function or method in the code's file that compiles to this very code."""
    statements = _statements("".join(linecache.getlines(code.co_filename)))
    # A method call on an imported name compiles differently, so the imports come along.
    imports = [s for s in statements if isinstance(s, (ast.Import, ast.ImportFrom))]
    for statement in statements:
        for member in statement.body if isinstance(statement, ast.ClassDef) else [statement]:
            if (
                isinstance(member, ast.FunctionDef)
                and member.name == code.co_name
                and code.co_firstlineno <= member.lineno <= _last_line(code)
            ):
                module = ast.Module([*imports, statement], [])
                if _holds(compile(module, code.co_filename, "exec", dont_inherit=True), code):
                    return member
    return None


def _last_line(code: types.CodeType) -> int:
    return max(line or 0 for _, _, line in code.co_lines())


def _holds(outer: types.CodeType, code: types.CodeType) -> bool:
    inner = (c for c in outer.co_consts if isinstance(c, types.CodeType))
    return any(c == code or _holds(c, code) for c in inner)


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
