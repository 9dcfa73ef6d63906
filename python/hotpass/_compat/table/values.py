"""The features that keep a size, a number or a branch from breaking or recompiling a graph."""

from hotpass._compat.features import Feature, Patch
from hotpass._compat.table.targets import (
    BUILDER,
    CALL_TENSOR,
    CALL_TORCH,
    VARIABLES,
    on_instructions,
)

SYMBOLIC_SIZES = Feature(
    "symbolic sizes in the first trace",
    "The first new batch size or length compiles again",
    modules=("_capture.tracer.sizes",),
    uses="""
    torch.fx.experimental.symbolic_shapes: DimDynamic.DUCK DimDynamic.STATIC
    torch.fx.experimental.symbolic_shapes: StatelessSymbolicContext
    """,
    patches=(
        Patch(f"{BUILDER}:_automatic_dynamic", "_capture.tracer.sizes:fix_gradient_buffer"),
        Patch(f"{BUILDER}:_automatic_dynamic", "_capture.tracer.sizes:choose_dynamic_sizes"),
        Patch("torch._dynamo.pgo:CodeId.make", "_capture.tracer.sizes:identify_code"),
    ),
)


IMAGE_SIZES = Feature(
    "one trace for all image sizes",
    "Some new heights and widths compile again",
    modules=("_capture.tracer.images",),
    uses="""
    torch._guards: TracingContext.try_get
    torch.fx.experimental.symbolic_shapes: DimDynamic.STATIC
    torch.utils._sympy.functions: FloorDiv IntTrueDiv
    """,
    patches=(
        Patch(
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
            "_capture.tracer.images:note_convolutions",
            observes=True,
        ),
        Patch(f"{BUILDER}:_automatic_dynamic", "_capture.tracer.images:vary_together"),
        Patch("torch._C:_select_conv_backend", "_capture.tracer.images:without_guards"),
        Patch("torch._meta_registrations:div_rtn", "_capture.tracer.images:floor_divide"),
        Patch("torch.fx.experimental.sym_node:SymNode.ceil", "_capture.tracer.images:ceil"),
        Patch("torch.fx.experimental.sym_node:SymNode.sym_max", "_capture.tracer.images:maximum"),
    ),
)


LOGGING = Feature(
    "logging from a graph",
    "A call of print or of a logger breaks the graph",
    modules=("_capture.tracer.logs",),
    uses="""
    torch._dynamo.config: ignore_logging_functions
    torch._dynamo.source: GlobalSource
    torch._dynamo.variables: TensorVariable TupleVariable
    torch._dynamo.variables.functions: FunctoolsPartialVariable
    torch._dynamo.variables.misc: DebuggingVariable StringFormatVariable
    """,
    patches=(
        Patch(
            f"{VARIABLES}.misc:DebuggingVariable.call_function",
            "_capture.tracer.logs:call_function",
        ),
        Patch(
            f"{VARIABLES}.misc:LoggingLoggerVariable.call_method",
            "_capture.tracer.logs:call_method",
        ),
    ),
)


LAYER_DROP = Feature(
    "deciding LayerDrop while tracing",
    "Each test of a random number breaks the graph",
    modules=("_capture.tracer.layer_drop",),
    uses="""
    torch._dynamo.variables: TensorVariable
    """,
    patches=(
        Patch(
            "torch._dynamo.symbolic_convert:compare_op_handlers.<",
            "_capture.tracer.layer_drop:compare_less",
        ),
    ),
)


CONDITIONS = Feature(
    "computing a branch's condition first",
    "A branch on a tensor's value breaks the graph, and a loop around it runs in Python",
    modules=("_capture.tracer.conditions",),
    uses="""
    torch._dynamo.variables: TensorVariable
    """,
    patches=(
        *on_instructions("_IF_TRUE|_IF_FALSE|UNARY_NOT", "_capture.tracer.conditions:test_truth"),
        Patch(CALL_TORCH, "_capture.tracer.conditions:call_torch"),
        Patch(CALL_TENSOR, "_capture.tracer.conditions:call_method"),
    ),
    self_test="branches_in_a_loop",
)


MESSAGES = Feature(
    "symbolic sizes in messages",
    "A size in an f-string compiles again for each value",
    modules=("_capture.tracer.messages",),
    uses="""
    torch._dynamo.variables.lazy: LazySymNodeFormatString
    torch._dynamo.variables.misc: StringFormatVariable
    """,
    patches=on_instructions("BUILD_STRING", "_capture.tracer.messages:build_string", observes=True),
)


COUNTERS = Feature(
    "making a counter on a module symbolic",
    "Each new value compiles again",
    patches=(Patch(f"{BUILDER}:VariableBuilder._wrap", "_capture.tracer.integers:wrap_value"),),
    self_test="counters_on_modules",
)
