"""Puts a call of one of Hotpass's functions in the graph, which Dynamo then does not look into."""

from collections.abc import Callable
from typing import Any

from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import UserFunctionVariable
from torch._dynamo.variables.builder import wrap_fx_proxy


def add_call(tx: Any, function: Callable[..., Any], args: Any, kwargs: Any, *first: Any) -> Any:
    """`args` and `kwargs` hold Dynamo's variables. The constants in `first` come before them."""
    proxies, named = proxy_args_kwargs(args, kwargs)
    return wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", function, (*first, *proxies), named)
    )


def inline(tx: Any, function: Callable[..., Any], *args: Any) -> Any:
    """Has Dynamo trace one of Hotpass's functions instead, as if the user had called it."""
    return UserFunctionVariable(function).call_function(tx, list(args), {})  # type: ignore[arg-type]
