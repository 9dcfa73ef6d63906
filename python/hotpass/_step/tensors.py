"""Runs an update's Python code on tensors that have no data, and records its operators.

Torch is asked once for each function and each kind of operand. All further parameters of that kind
cost a lookup.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hotpass._lowering.importer import operators
from hotpass._step.host import Term, Untraceable
from hotpass._step.memory import Cell, Memory, Ref, View
from hotpass._step.numbers import DeviceNumber, HostInteger, HostNumber, Number, from_term
from hotpass._step.recipes import Recipe
from hotpass._step.signatures import Signature, positional, signature_of
from hotpass._step.values import Value

aten = torch.ops.aten

# The functions that pass a number on to an operator as it is, and whose results it does not shape.
_ARITHMETIC = re.compile(
    r"_*[ri]?(add|sub|mul|div|true_?div(ide)?|pow|lerp|addcmul|addcdiv|addmm|baddbmm|where|fill"
    r"|clamp(_min|_max)?|clip|masked_fill|(new_)?full(_like)?|eq|ne|lt|le|gt|ge)_*"
)
_READS_MEMORY = ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "tolist", "numpy")
_SAME_TENSOR = (aten.detach.default, aten.alias.default)
_NARROW = (torch.float16, torch.bfloat16)
_DTYPES = {bool: torch.bool, int: torch.int64}
_FACTORS = {"alpha", "beta", "value"}  # numbers, even if they are given as tensors
_CPU = torch.device("cpu")
_CONSTANTS = {bool, int, float, str, type(None), torch.dtype, torch.device, torch.memory_format}
_NUMBERS = {HostNumber, HostInteger, DeviceNumber}
_ABSENT = object()


class Traced(torch.Tensor):
    """Stands for a tensor in the user's code."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _ref: Ref
    _recorder: "Recorder"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise Untraceable("a tensor is used after the step that it belongs to")

    @property
    def grad(self) -> "Traced | None":  # type: ignore[override]
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            gradient = self._recorder.memory.gradient(self._ref)
            return None if gradient is None else self._recorder.tensor(gradient)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "grad" or not (value is None or isinstance(value, Traced)):
            raise Untraceable(f"it sets the attribute {name} of a tensor")
        self._recorder.memory.set_gradient(self._ref, None if value is None else value._ref)

    def __getattr__(self, name: str) -> Any:
        """An attribute that the user has put on a parameter, such as a factor for its rate."""
        host, position = self._recorder.memory.host, self._ref.position
        if position is not None and not name.startswith("__"):
            term = host.apply(_own_attribute, host.leaf(position), name)
            if type(term.value) not in (object, bool, int, float, str, type(None)):
                raise Untraceable(f"it reads the attribute {name} of a tensor")
            if (value := from_term(host, term)) is not _ABSENT:
                return value
        raise AttributeError(name)


def _own_attribute(tensor: torch.Tensor, name: str) -> Any:
    return vars(tensor).get(name, _ABSENT)


class Recorder:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.is_unrounded = False  # 16-bit results are kept in float32, as in a fused kernel
        self._markers: dict[float, Number] = {}
        self._unseen: set[float] = set()
        self._recipes: dict[tuple[Any, ...], Recipe | None] = {}
        self._learning: Recipe | None = None

    def tensor(self, ref: Ref) -> Traced:
        if ref.traced is None:
            kind = ref.type
            if not kind.is_static:
                raise Untraceable("it updates a tensor whose size may change")
            real = None if ref.position is None else self.memory.leaves[ref.position]
            ref.traced = torch.Tensor._make_wrapper_subclass(
                Traced,
                kind.sizes,
                kind.strides,
                dtype=kind.dtype,
                device=kind.device,
                requires_grad=real is not None and real.requires_grad,
            )
            is_parameter = type(real) is torch.nn.Parameter
            vars(ref.traced).update(_ref=ref, _recorder=self, _is_param=is_parameter)
        return ref.traced  # type: ignore[no-any-return]

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with torch.no_grad(), _Dispatch(self), _Functions(self):
            yield

    def call_function(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key, values = [function, *kwargs], list[Any]()
        if self._learning or not _describe_call((*args, *kwargs.values()), key, values):
            return self._ask_torch(function, args, kwargs)
        if (call := tuple(key)) in self._recipes:
            if (known := self._recipes[call]) is None:
                return self._ask_torch(function, args, kwargs)
            return self.tensor(known.follow(values, self._apply))
        recipe = self._learning = Recipe(values)
        try:
            result = self._ask_torch(function, args, kwargs)
        finally:
            self._learning = None
        self._recipes[call] = recipe.finish(result._ref if type(result) is Traced else None)
        return result

    def _ask_torch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "")
        if name == "__get__":
            return function(*args)
        if name == "item":
            return self._item(args[0])
        if name in _READS_MEMORY:
            raise Untraceable(f"it calls {name}")
        if name.startswith("_foreach_"):
            return self._for_each(name.removeprefix("_foreach_"), args, kwargs)
        if name in ("tensor", "as_tensor") and isinstance(args[0], (int, float)):
            dtype = kwargs.get("dtype") or _DTYPES.get(args[0].__class__)
            named = {**kwargs, "dtype": dtype or torch.get_default_dtype()}
            return self.call_function(torch.full, ((), args[0]), named)
        for key in _FACTORS & kwargs.keys():
            if type(kwargs[key]) is Traced and _ARITHMETIC.fullmatch(name):
                kwargs[key] = self._item(kwargs[key])
        if kwargs.get("out") is not None:
            out, result = kwargs.pop("out"), self.call_function(function, args, kwargs)
            if out.shape != result.shape:
                raise Untraceable("it has an operator resize its result")
            return out.copy_(result)
        if any(isinstance(x, Number) for x in (*args, *kwargs.values())):
            return self._call_with_numbers(function, name, args, kwargs)
        return function(*map(_pinned, args), **{key: _pinned(x) for key, x in kwargs.items()})

    def _item(self, tensor: Traced) -> Any:
        content, host = tensor._ref.cell.content, self.memory.host
        if isinstance(content, Term):
            with torch._C._DisableTorchDispatch():
                return from_term(host, host.apply(torch.Tensor.item, content))
        if not tensor.is_floating_point():
            raise Untraceable("it uses the value of a tensor in Python")
        return DeviceNumber(tensor.reshape(()).to(torch.float64, copy=True))

    def _for_each(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """One call for each position in the lists, in order."""
        stem = name.removesuffix("_")
        renamed = {"maximum": "clamp_min", "minimum": "clamp_max"}.get(stem, stem)
        function = (
            torch.linalg.vector_norm
            if name == "norm"
            else getattr(torch.Tensor if stem != name else torch, name.replace(stem, renamed))
        )
        if stem in ("addcmul", "addcdiv") and len(args) > 3:
            args, kwargs = args[:3], {"value": args[3]}
        given = (*args, *kwargs.values())
        (length,) = {len(x) for x in given if isinstance(x, (list, tuple))}
        results = []
        for k in range(length):
            one = [x[k] if isinstance(x, (list, tuple)) else x for x in given]
            named = dict(zip(kwargs, one[len(args) :], strict=True))
            results.append(self.call_function(function, one[: len(args)], named))
        return tuple(results)

    def _call_with_numbers(self, function: Any, name: str, args: Any, kwargs: Any) -> Any:
        """Torch needs real floats. Each number gets its own, by which it is found again."""
        given = (*args, *kwargs.values())
        dtypes = [x.dtype for x in given if isinstance(x, Traced) and x.dtype != torch.bool]
        dtypes += [kwargs["dtype"]] if kwargs.get("dtype") else []
        is_real = bool(dtypes) and all(dtype.is_floating_point for dtype in dtypes)
        self._markers = {}

        def mark(x: Any) -> Any:
            stays_open = isinstance(x, Number) and (is_real or not isinstance(x, HostInteger))
            if not (stays_open and _ARITHMETIC.fullmatch(name)):
                return _pinned(x)
            marker = 0.7310585786 + len(self._markers) / 2**20
            self._markers[marker] = x
            return marker

        args, kwargs = [*map(mark, args)], {key: mark(x) for key, x in kwargs.items()}
        self._unseen = set(self._markers)
        result = function(*args, **kwargs)
        if self._unseen:
            raise Untraceable(f"{name} computes with a setting before it calls an operator")
        self._markers = {}
        return result

    def call_operator(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if operator.namespace == "profiler":
            return operator(*args, **kwargs)
        if operator in _SAME_TENSOR:
            ref = self._unmarked(args[0])
            return self.tensor(Ref(ref.cell, ref.views))
        if operator is aten._local_scalar_dense.default:
            number = self._item(args[0]) if isinstance(args[0]._ref.cell.content, Term) else None
            return _pinned(Number() if number is None else number)
        given = [*map(self._unmarked, operators.describe(operator).bind(args, kwargs))]
        signature = signature_of(operator, given)
        on_host = None if signature.is_view else self._on_host(signature, given)
        results = self._apply(signature, given, on_host)
        if self._learning:
            self._learning.spoil() if on_host else self._learning.add(signature, given, results)
        tensors = tuple(map(self.tensor, results))
        return tensors if signature.is_tuple else tensors[0]

    def _apply(self, signature: Signature, given: list[Any], term: Term | None = None) -> list[Ref]:
        """Records an operator, unless the host has computed it as `term`."""
        operator, types = signature.operator, signature.types
        if signature.is_view:
            if signature.is_tuple or isinstance(given[0].cell.content, Term):
                if types[0].sizes or signature.is_tuple:
                    raise Untraceable(f"it calls {operator}")
                return [Ref(given[0].cell)]
            return [Ref(given[0].cell, (*given[0].views, View(operator, given[1:], types[0])))]
        contents: Any = [term] if term else self._in_program(signature, given)
        if signature.functional is not operator:
            self.memory.write(given[0], contents[0])
            return given[:1]
        refs = [Ref(Cell(kind, content)) for kind, content in zip(types, contents, strict=True)]
        if signature.first_value is not None and term is None:
            refs[0].cell.fill = contents[0], signature.first_value
        return refs

    def _unmarked(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            if not isinstance(x, Traced):
                raise Untraceable("it uses a tensor that is not a part of the optimizer")
            return x._ref
        if type(x) is float and x in self._markers:
            self._unseen.discard(x)
            return self._markers[x]
        return [*map(self._unmarked, x)] if isinstance(x, (list, tuple)) else x

    def _on_host(self, signature: Signature, given: list[Any]) -> Term | None:
        """Work on CPU scalars alone, such as step counts, whose values Python may ask for."""
        operator, types = signature.functional, signature.types
        if len(types) > 1 or types[0].sizes or types[0].device != _CPU:
            return None
        args = [x.cell.content if type(x) is Ref else getattr(x, "term", x) for x in given]
        is_known = all(
            isinstance(arg, Term) or not (isinstance(x, (Ref, Number)) or _has_refs(x))
            for x, arg in zip(given, args, strict=True)
        )
        if not is_known or torch.Tag.nondeterministic_seeded in operator.tags:
            return None
        return self.memory.host.apply(positional(operator, types[0].dtype), *args)

    def _in_program(self, signature: Signature, given: list[Any]) -> list[Value]:
        operator, types = signature.functional, signature.computed
        # A number from `item` keeps its precision beside a 16-bit tensor. As a tensor it would not.
        is_wide = self.is_unrounded or DeviceNumber in map(type, given)
        if is_wide := is_wide and torch.Tag.pointwise in operator.tags:
            types = [x._replace(dtype=torch.float32) if x.dtype in _NARROW else x for x in types]
        return self.memory.call(operator, self._operands(given, is_wide), types)

    def _operands(self, given: list[Any], is_wide: bool) -> list[Any]:
        memory, operands = self.memory, given.copy()
        for k, x in enumerate(given):
            kind = type(x)
            if kind is Ref:
                widens = is_wide and x.cell.type.dtype in _NARROW
                operands[k] = memory.read(x, torch.float32 if widens else None)
            elif kind is DeviceNumber:
                operands[k] = memory.read(x.tensor._ref)
            elif kind in _NUMBERS:
                operands[k] = memory.from_host(x.term)
            elif kind is list:
                operands[k] = self._operands(x, is_wide)
        return operands


def _describe_call(given: Sequence[Any], key: list[Any], values: list[Any]) -> bool:
    """Adds to `key` all that torch can see of the arguments. Gives whether a recipe may apply."""
    seen: list[int] = []
    for x in given:
        kind = type(x)
        if kind in _CONSTANTS:
            key += kind, x if x else repr(x)  # -0.0 equals 0.0
            continue
        if kind is Traced and type(x._ref.cell.content) is not Term:
            x = x._ref
            key.append(x.type)
        elif kind in _NUMBERS:
            key.append(kind)
        else:
            return False
        values.append(x)
        seen.append(id(x))
        key.append(seen.index(id(x)))
    return not torch.is_grad_enabled()


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._call = recorder.call_function

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


class _Dispatch(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._call = recorder.call_operator

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo is off wherever this runs

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._call(func, args, kwargs or {})


def _pinned(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_pinned, x))
    return x.concrete() if isinstance(x, Number) else x


def _has_refs(x: Any) -> bool:
    return type(x) is list and any(type(item) is Ref for item in x)
