"""The features that shorten the start."""

from hotpass._compat.features import Feature, Patch, Scope
from hotpass._compat.table.targets import (
    BUILDER,
    CALL_FUNCTION,
    CALL_MODULE,
    CALL_TORCH,
    SIDE_EFFECTS,
    TRANSLATOR,
    VARIABLES,
)

_SIZE_OPERATORS = (
    *("add", "sub", "mul", "int_floordiv", "mod", "sym_min", "sym_max"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)


LAYER_REUSE = Feature(
    "layer reuse",
    "Each layer is traced on its own, so compiling takes longer",
    modules=("_capture.layers",),
    uses="""
    torch: _C._functorch.peek_interpreter_stack
    torch._dynamo.exc: UnspecializeRestartAnalysis
    torch._dynamo.guards: GuardBuilder.ID_MATCH make_dupe_guard
    torch._dynamo.source: DictGetItemSource GenericAttrSource NNModuleSource TypeSource
    torch._dynamo.variables: CellVariable ConstDictVariable FunctoolsPartialVariable ListVariable
    torch._dynamo.variables: NestedUserFunctionVariable TensorVariable TupleVariable
    torch._dynamo.variables: UserDefinedClassVariable UserDefinedObjectVariable UserMethodVariable
    torch._dynamo.variables.base: AttributeMutationExisting ValueMutationExisting ValueMutationNew
    torch._dynamo.variables.base: VariableTracker.visit
    torch._dynamo.variables.builder: SourcelessBuilder.create VariableBuilder
    torch._dynamo.variables.lazy: LazyCache LazyVariableTracker
    torch._dynamo.variables.torch_function: TensorWithTFOverrideVariable
    torch._guards: ChainedSource Guard Source
    """,
    patches=(
        Patch(CALL_MODULE, "_capture.layers.stacks:call_module", Scope.SHORTCUT),
        Patch(f"{TRANSLATOR}.step", "_capture.layers.stacks:step", Scope.SHORTCUT),
        Patch(
            f"{VARIABLES}.tensor:TensorVariable.call_method",
            "_capture.layers.stacks:call_tensor_method",
            Scope.SHORTCUT,
        ),
        Patch(CALL_TORCH, "_capture.layers.stacks:call_torch", Scope.SHORTCUT),
        Patch(
            f"{VARIABLES}.higher_order_ops:CheckpointHigherOrderVariable.call_function",
            "_capture.layers.stacks:call_checkpoint",
            Scope.SHORTCUT,
        ),
        Patch(
            f"{VARIABLES}.tensor:TensorVariable._method_register_hook",
            "_capture.layers.tensor_hooks:register",
            Scope.SHORTCUT,
        ),
        Patch(CALL_FUNCTION, "_capture.layers.replayed_effects:call_function", Scope.SHORTCUT),
        Patch(
            f"{BUILDER}:VariableBuilder.__call__",
            "_capture.layers.layer_guards:guard_alias",
            Scope.SHORTCUT,
            observes=True,
        ),
        Patch(
            f"{SIDE_EFFECTS}.check_allowed_side_effect",
            "_capture.layers.effects:note_write",
            Scope.SHORTCUT,
            observes=True,
        ),
        Patch(
            f"{SIDE_EFFECTS}.store_attr",
            "_capture.layers.effects:note_store",
            Scope.SHORTCUT,
            observes=True,
        ),
    ),
    self_test="stacks_of_layers",
)


KNOWN_BREAKS = Feature(
    "keeping track of graph breaks",
    "The report lacks them, and code with breaks takes longer to compile",
    patches=(
        Patch(CALL_FUNCTION, "_capture.tracer.breaks:call_function"),
        Patch(f"{TRANSLATOR}.log_graph_break", "_capture.tracer.breaks:log_graph_break"),
    ),
)


TRACE_CACHE = Feature(
    "the trace cache",
    "A restart takes as long as a first start",
    patches=(
        Patch(
            "torch._dynamo.output_graph:OutputGraph.mark_bytecode_tracing_start",
            "_lowering.precompile:begin",
            Scope.SHORTCUT,
            observes=True,
        ),
    ),
    self_test="restarts",
)


MEMOS = Feature(
    "remembering types and sizes while tracing",
    "Compiling takes longer",
    modules=("_lowering.memo",),
    uses="""
    torch: _C._get_cudnn_enabled _C._get_mkldnn_enabled
    torch._logging._internal: log_state.artifact_names trace_log.handlers
    torch._subclasses.fake_tensor: in_kernel_invocation_manager
    torch.fx.experimental.sym_node: SymNode.__new__
    """,
    patches=(
        Patch(
            "torch._subclasses.fake_tensor:FakeTensorMode.dispatch",
            "_lowering.memo.fakes:dispatch",
            Scope.TEMPORARY,
        ),
        Patch(
            "torch.fx.experimental.sym_node:SymNode.wrap_int",
            "_lowering.memo.sizes:wrap_int",
            Scope.TEMPORARY,
        ),
        Patch(
            "torch._subclasses.functional_tensor:FunctionalTensor.__new__",
            "_lowering.memo.sizes:wrap_tensor",
            Scope.TEMPORARY,
        ),
        Patch("torch._dynamo.symbolic_convert:get_funcname", "_lowering.memo.logs:only_if_logging"),
        Patch(
            "torch._functorch._aot_autograd.graph_compile:_log_joint_graph",
            "_lowering.memo.logs:only_if_logging",
        ),
        *(
            Patch(
                f"torch.fx.experimental.sym_node:SymNode._{name}",
                "_lowering.memo.sizes:binary",
                Scope.TEMPORARY,
            )
            for name in _SIZE_OPERATORS
        ),
    ),
    self_test="repeated_views",
)
