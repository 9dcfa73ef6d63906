"""The features that trace one kind of torch call."""

from hotpass._compat.features import Feature, Patch, Scope
from hotpass._compat.table.targets import (
    BUILDER,
    CALL_FUNCTION,
    CALL_MODULE,
    CALL_SKIPPED,
    CALL_TENSOR,
    CALL_TORCH,
    SIDE_EFFECTS,
    TRANSLATOR,
    VARIABLES,
)

DEFAULT_DEVICE = Feature(
    "tracing `with torch.device`",
    "It breaks the graph",
    modules=("_capture.tracer.default_device",),
    uses="""
    torch._dynamo.variables.ctx_manager: ContextWrappingVariable
    torch.utils._device: DeviceContext _device_constructors
    """,
    patches=(
        Patch(
            f"{TRANSLATOR}.setup_or_before_with",
            "_capture.tracer.default_device:begin_with",
            observes=True,
        ),
        Patch(CALL_TORCH, "_capture.tracer.default_device:call_torch"),
        Patch(CALL_TENSOR, "_capture.tracer.default_device:call_method", observes=True),
        Patch(
            f"{VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph",
            "_capture.tracer.default_device:trace_backward",
        ),
    ),
)


FOREACH = Feature(
    "compiling in-place _foreach calls",
    "Graphs with such calls run eagerly",
    modules=("_capture.tracer.foreach",),
    uses="""
    torch._dynamo.variables: ListVariable TensorVariable
    torch._dynamo.variables.lists: BaseListVariable
    """,
    patches=(Patch(CALL_TORCH, "_capture.tracer.foreach:call_torch"),),
    eager_calls=r"_foreach_\w+_(\.\w+)?",
)


UNIQUE = Feature(
    "compiling unique",
    "Graphs that call it run eagerly",
    modules=("_capture.tracer.unique",),
    patches=(Patch("torch._subclasses.fake_impls:_unique", "_capture.tracer.unique:predict"),),
    eager_calls=r"_?unique\w*(\.\w+)?",
)


DERIVATIVES = Feature(
    "derivatives inside a graph",
    "autograd.grad breaks the graph, and jvp may run eagerly",
    modules=("_capture.tracer.derivatives",),
    uses="""
    torch._dynamo.exc: UnspecializeRestartAnalysis
    torch._dynamo.guards: GuardBuilder.NONE_MATCH
    torch._dynamo.variables: TensorVariable
    """,
    patches=(
        Patch(CALL_TORCH, "_capture.tracer.derivatives:call_torch"),
        Patch(CALL_SKIPPED, "_capture.tracer.derivatives:call_skipped"),
        Patch(
            f"{VARIABLES}.ctx_manager:DualLevelContextManager.enter",
            "_capture.tracer.derivatives:enter_forward_mode",
            observes=True,
        ),
        Patch(f"{BUILDER}:_automatic_dynamic", "_capture.tracer.derivatives:choose_sizes"),
    ),
)


RECURRENT = Feature(
    "recurrent layers inside a graph",
    "Each LSTM, GRU or RNN breaks the graph",
    modules=("_capture.tracer.recurrent", "_ops.recurrent"),
    uses="""
    torch: _pack_padded_sequence
    torch._dynamo.config: capture_dynamic_output_shape_ops
    """,
    patches=(
        Patch(f"{BUILDER}:VariableBuilder.wrap_module", "_capture.tracer.recurrent:allow_layers"),
        Patch(CALL_TORCH, "_capture.tracer.recurrent:call_torch"),
        Patch(CALL_FUNCTION, "_capture.tracer.recurrent:call_function"),
        Patch(CALL_SKIPPED, "_capture.tracer.recurrent:call_skipped"),
    ),
)


SCANS = Feature(
    "associative scans as one kernel",
    "Each is traced as a tree of slices, for one length",
    modules=("_capture.tracer.scans", "_ops.associative_scan"),
    uses="""
    torch._higher_order_ops.associative_scan: associative_scan.__code__ associative_scan_op
    torch._higher_order_ops.associative_scan: generic_associative_scan
    torch._higher_order_ops.scan: scan_op
    torch._higher_order_ops.utils: materialize_as_graph redirect_to_mode
    torch._higher_order_ops.while_loop: while_loop_op while_loop_stack_output_op
    torch.utils._pytree: tree_flatten tree_unflatten
    torch.utils.checkpoint: _CachedTorchDispatchMode _CachingTorchDispatchMode
    """,
    patches=(
        Patch(CALL_FUNCTION, "_capture.tracer.scans:call_function"),
        Patch(
            f"{VARIABLES}.higher_order_ops:_call_function_and_unflatten_output",
            "_capture.tracer.scans:call_operator",
        ),
        Patch(
            "torch._higher_order_ops.scan:materialize_as_graph",
            "_capture.tracer.scans:trace_backward_step",
            needed_before="2.16",
        ),
    ),
)


FLEX_ON_CPU = Feature(
    "training with flex attention on a CPU",
    "Torch refuses such a call, as it does in eager",
    modules=("_capture.tracer.flex",),
    patches=(Patch(CALL_FUNCTION, "_capture.tracer.flex:call_function"),),
)


LEAVES = Feature(
    "tracing requires_grad_",
    "It may break the graph",
    modules=("_capture.tracer.leaves",),
    uses="""
    torch: _C._are_functorch_transforms_active
    torch._dynamo.exc: UnspecializeRestartAnalysis
    torch._dynamo.source: DictGetItemSource GlobalSource
    torch._dynamo.variables: TensorVariable TupleVariable
    torch.nn: Module._call_impl
    torch.nn.modules.module: _has_any_global_hook
    """,
    patches=(
        Patch(CALL_TENSOR, "_capture.tracer.leaves:call_method"),
        Patch(CALL_MODULE, "_capture.tracer.leaves:call_module"),
        Patch(
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
            "_capture.tracer.leaves:check_escapes",
            observes=True,
        ),
    ),
    self_test="new_leaves",
)


TO_LIST = Feature(
    "tracing tolist",
    "Unsigned counts break the graph, and a masked list leaves its frame to eager",
    modules=("_capture.tracer.to_list",),
    patches=(Patch(CALL_TENSOR, "_capture.tracer.to_list:call_method"),),
)


TOPK_COUNTS = Feature(
    "counting a router's choices in the graph",
    "bincount waits for the GPU",
    modules=("_capture.tracer.topk_counts",),
    patches=(
        Patch(CALL_TORCH, "_capture.tracer.topk_counts:call_torch", Scope.SHORTCUT),
        Patch(CALL_TENSOR, "_capture.tracer.topk_counts:call_method", Scope.SHORTCUT),
    ),
    self_test="counts_of_choices",
)


LIBRARIES = Feature(
    "its support for model libraries",
    "Their experts, heads and recorders break the graph, and their recurrences are unrolled",
    modules=("_integrations",),
    uses="""
    torch._dynamo.exc: UnspecializeRestartAnalysis
    torch._dynamo.guards: GuardBuilder.CLOSURE_MATCH GuardBuilder.ID_MATCH
    torch._dynamo.variables: TensorVariable
    """,
    patches=(
        Patch(CALL_FUNCTION, "_integrations.tracing:prepare_call"),
        Patch(CALL_FUNCTION, "_integrations.tracing:break_at_image_loop"),
        Patch(
            "torch._dynamo.convert_frame:ConvertFrame.__call__",
            "_integrations.tracing:skip_image_loop",
        ),
        Patch(CALL_FUNCTION, "_integrations.tracing:pack_images", Scope.SHORTCUT),
        Patch(CALL_FUNCTION, "_integrations.tracing:replace_function", Scope.SHORTCUT),
        Patch(CALL_FUNCTION, "_integrations.tracing:use_stand_in", Scope.SHORTCUT),
        Patch(
            f"{VARIABLES}.misc:AutogradFunctionVariable.call_apply",
            "_integrations.tracing:replace_head",
            Scope.SHORTCUT,
        ),
        Patch(
            f"{SIDE_EFFECTS}.store_attr",
            "_integrations.tracing:note_store",
            Scope.SHORTCUT,
            observes=True,
        ),
    ),
)
