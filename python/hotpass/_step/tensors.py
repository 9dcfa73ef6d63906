"""Runs an update's Python code on tensors that have no data, and records its operators.

The types of an operator's results are worked out once for each kind of operand. All further
parameters of that kind cost a lookup.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from hotpass._lowering.importer import operators
from hotpass._step.host import Term, Untraceable
from hotpass._step.memory import Cell, Memory, Ref, View
from hotpass._step.numbers import DeviceNumber, HostInteger, HostNumber, Number, from_term
from hotpass._step.values import Type

aten = torch.ops.aten

# The functions that pass a number on to an operator as it is, and whose results it does not shape.
_ARITHMETIC = re.compile(
    r"_*[ri]?(add|sub|mul|div|true_?div(ide)?|pow|lerp|addcmul|addcdiv|addmm|baddbmm|where|fill"
    r"|clamp(_min|_max)?|clip|masked_fill|(new_)?full(_like)?|eq|ne|lt|le|gt|ge)_*"
)
_READS_MEMORY = ("data_ptr", "const_data_ptr", "untyped_storage", "storage", "tolist", "numpy")
_SAME_TENSOR = (aten.detach.default, aten.alias.default)
_FILLS = {aten.zeros: 0, aten.zeros_like: 0, aten.new_zeros: 0, aten.ones: 1, aten.ones_like: 1}
_NARROW = (torch.float16, torch.bfloat16)
_DTYPES = {bool: torch.bool, int: torch.int64}
_FACTORS = {"alpha", "beta", "value"}  # numbers, even if they are given as tensors
_CPU = torch.device("cpu")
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


class _Operand(NamedTuple):
    """What the types of an operator's results may depend on, of one argument."""

    type: Type | None  # None for a number that may change


class Recorder:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.is_unrounded = False  # 16-bit results are kept in float32, as in a fused kernel
        self._markers: dict[float, Number] = {}
        self._unseen: set[float] = set()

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
        functional, is_view = _classify(operator)
        given = [*map(self._unmarked, operators.describe(operator).bind(args, kwargs))]
        types, is_tuple = _predict(operator, functional, tuple(map(_describe, given)))
        if is_view:
            if is_tuple or isinstance(given[0].cell.content, Term):
                if types[0].sizes or is_tuple:
                    raise Untraceable(f"it calls {operator}")
                return self.tensor(Ref(given[0].cell))
            views = (*given[0].views, View(operator, given[1:], types[0]))
            return self.tensor(Ref(given[0].cell, views))
        contents = self._on_host(functional, given, types) or self._in_program(
            functional, given, types
        )
        if functional is not operator:
            self.memory.write(given[0], contents[0])
            return args[0]
        cells = [Cell(kind, content) for kind, content in zip(types, contents, strict=True)]
        if operator.overloadpacket in _FILLS and not isinstance(contents[0], Term):
            cells[0].fill = contents[0], _FILLS[operator.overloadpacket]
        tensors = tuple(self.tensor(Ref(cell)) for cell in cells)
        return tensors if is_tuple else tensors[0]

    def _unmarked(self, x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            if not isinstance(x, Traced):
                raise Untraceable("it uses a tensor that is not a part of the optimizer")
            return x._ref
        if type(x) is float and x in self._markers:
            self._unseen.discard(x)
            return self._markers[x]
        return [*map(self._unmarked, x)] if isinstance(x, (list, tuple)) else x

    def _on_host(self, operator: Any, given: list[Any], types: Sequence[Type]) -> list[Any] | None:
        """Work on CPU scalars alone, such as step counts, whose values Python may ask for."""
        if len(types) > 1 or types[0].sizes or types[0].device != _CPU:
            return None
        args = [x.cell.content if type(x) is Ref else getattr(x, "term", x) for x in given]
        is_known = all(
            isinstance(arg, Term) or not (isinstance(x, (Ref, Number)) or _has_refs(x))
            for x, arg in zip(given, args, strict=True)
        )
        if not is_known or torch.Tag.nondeterministic_seeded in operator.tags:
            return None
        return [self.memory.host.apply(_positional(operator, types[0].dtype), *args)]

    def _in_program(self, operator: Any, given: list[Any], types: Sequence[Type]) -> list[Any]:
        # A number from `item` keeps its precision beside a 16-bit tensor. As a tensor it would not.
        is_wide = self.is_unrounded or any(isinstance(x, DeviceNumber) for x in given)
        is_wide = is_wide and torch.Tag.pointwise in operator.tags

        def operand(x: Any) -> Any:
            if type(x) is Ref:
                widens = is_wide and x.cell.type.dtype in _NARROW
                return self.memory.read(x, torch.float32 if widens else None)
            if isinstance(x, HostNumber):
                return self.memory.from_host(x.term)
            if isinstance(x, DeviceNumber):
                return self.memory.read(x.tensor._ref)  # type: ignore[attr-defined]
            return [*map(operand, x)] if type(x) is list else x

        if is_wide:
            types = [x._replace(dtype=torch.float32) if x.dtype in _NARROW else x for x in types]
        return self.memory.call(
            operator, [*map(operand, given)], _computed_as(operator, given, types)
        )


def _computed_as(operator: Any, given: list[Any], types: Sequence[Type]) -> Sequence[Type]:
    """An in-place operator computes in its operands' common dtype, and then rounds."""
    dtypes = {x.type.dtype for x in given if type(x) is Ref and x.type.sizes}
    if len(dtypes) < 2 or not types[0].dtype.is_floating_point:
        return types
    if torch.Tag.pointwise not in operator.tags:
        return types
    return [x._replace(dtype=functools.reduce(torch.promote_types, dtypes, x.dtype)) for x in types]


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


def _describe(x: Any) -> Any:
    if type(x) is Ref:
        return _Operand(x.type)
    if type(x) is list:
        return tuple(map(_describe, x))
    return _Operand(None) if isinstance(x, Number) else (type(x), x)


@functools.cache
def _classify(operator: Any) -> tuple[Any, bool]:
    """The variant of an operator that writes nothing, and whether it gives a view."""
    schema = operator._schema
    if operator.namespace != "aten" or torch.Tag.inplace_view in operator.tags:
        raise Untraceable(f"it calls {operator}")
    if not schema.is_mutable:
        return operator, "aliases" in operators.describe(operator).marks
    stem = operator.overloadpacket.__name__.removesuffix("_")
    wanted = [(x.name, str(x.type)) for x in schema.arguments]
    for packet in (getattr(aten, name, None) for name in (stem, f"{stem}_functional")):
        for other in (getattr(packet, name) for name in (packet.overloads() if packet else ())):
            has_same = [(x.name, str(x.type)) for x in other._schema.arguments] == wanted
            if has_same and not other._schema.is_mutable and len(schema.returns) == 1:
                return other, False
    raise Untraceable(f"it calls {operator}")


@functools.cache
def _positional(operator: Any, dtype: torch.dtype | None = None) -> Callable[..., Any]:
    """The operator as a function of positional arguments, with a result of this dtype."""
    keywords = [x.name for x in operator._schema.arguments if x.kwarg_only]
    count = len(operator._schema.arguments) - len(keywords)

    def call(*args: Any) -> Any:
        result = operator(*args[:count], **dict(zip(keywords, args[count:], strict=True)))
        return result if dtype is None else result.to(dtype)

    return call


@functools.lru_cache(maxsize=1 << 14)
def _predict(operator: Any, functional: Any, given: tuple[Any, ...]) -> tuple[list[Type], bool]:
    """The types of an operator's results, and whether they come as a tuple."""
    devices: list[torch.device] = []

    def example(x: Any) -> Any:
        if isinstance(x, _Operand):
            if x.type is None:
                return 0.5
            devices.append(x.type.device)
            return x.type.empty("meta")
        if not (len(x) == 2 and isinstance(x[0], type)):
            return [*map(example, x)]
        return x[1]

    args = [*map(example, given)]
    device = next((d for d in devices if d != _CPU), _CPU)
    for position, (name, _) in enumerate(operators.describe(operator).parameters):
        if name == "device":
            device, args[position] = args[position] or device, torch.device("meta")
    if functional is not operator:
        device = devices[0]
    if device.type == "cuda" and device.index is None:
        raise Untraceable("it names a GPU without its index")
    result = _positional(operator)(*args)
    results = result if isinstance(result, (list, tuple)) else [result]
    if not results or not all(isinstance(x, torch.Tensor) for x in results):
        raise Untraceable(f"it calls {operator}")
    return [Type.of(x)._replace(device=device) for x in results], results is result
