"""Every private name of torch's that Hotpass uses, and every function that it patches, by feature.

To add a row, give the feature the modules that only it needs, and add it to `FEATURES`.
tests/python/test_compat.py prints the lines that `uses` lacks. Other modules import what `COMPILER`
lists, and the row of a feature leaves that out.
"""

import dis
import re

from hotpass._compat.features import Feature, Patch, Scope

TESTED_RELEASES = ("2.11", "2.16")

_VARIABLES = "torch._dynamo.variables"
_BUILDER = f"{_VARIABLES}.builder"
_CALL_FUNCTION = f"{_VARIABLES}.functions:BaseUserFunctionVariable.call_function"
_CALL_MODULE = f"{_VARIABLES}.nn_module:UnspecializedNNModuleVariable.call_function"
_CALL_SKIPPED = f"{_VARIABLES}.functions:SkipFunctionVariable.call_function"
_CALL_TENSOR = f"{_VARIABLES}.tensor:TensorVariable.call_method"
_CALL_TORCH = f"{_VARIABLES}.torch:TorchInGraphFunctionVariable.call_function"
_SIDE_EFFECTS = "torch._dynamo.side_effects:SideEffects"
_TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
_SIZE_OPERATORS = (
    *("add", "sub", "mul", "int_floordiv", "mod", "sym_min", "sym_max"),
    *("eq", "ne", "lt", "le", "gt", "ge", "and_", "or_"),
)


def _on_instructions(names: str, extension: str, *, observes: bool = False) -> tuple[Patch, ...]:
    """Patches the tracing of each bytecode instruction whose name has a match for `names`."""
    return tuple(
        Patch(
            f"torch._dynamo.symbolic_convert:{translator}.dispatch_table.{opcode}",
            extension,
            observes=observes,
        )
        for translator in ("InstructionTranslator", "InliningInstructionTranslator")
        for name, opcode in dis.opmap.items()
        if re.search(names, name)
    )


def _for_old_releases(target: str, correction: str, *, observes: bool = False) -> Patch:
    extension = f"_capture.tracer.old_releases:{correction}"
    return Patch(f"{_VARIABLES}.{target}", extension, observes=observes, needed_before="2.16")


def _for_weak_streams(target: str, correction: str, scope: Scope = Scope.OUR_FRAMES) -> Patch:
    return Patch(target, f"_capture.tracer.weak_streams:{correction}", scope, needed_before="2.16")


COMPILER = Feature(
    "compiling",
    "All code runs eagerly",
    modules=("_capture.frames",),
    uses="""
    torch: _C.DispatchKey.CompositeImplicitAutograd _C.TensorBase _C._DisableAutocast
    torch: _C._DisablePythonDispatcher _C._DisableTorchDispatch _C._VariableFunctions
    torch: _C._aoti.alloc_tensors_by_stealing_from_void_ptrs
    torch: _C._aoti.unsafe_alloc_void_ptrs_from_tensors
    torch: _C._autograd._get_current_graph_task_keep_graph _C._autograd._saved_tensors_hooks_enable
    torch: _C._autograd._saved_tensors_hooks_get_disabled_error_message
    torch: _C._autograd._top_saved_tensors_default_hooks _C._cuda_getDeviceCount?
    torch: _C._cuda_beginAllocateCurrentThreadToPool? _C._cuda_endAllocateToPool?
    torch: _C._current_graph_task_id _C._dispatch_has_kernel
    torch: _C._dynamo.eval_frame._FrameAction.DEFAULT _C._dynamo.eval_frame._FrameAction.SKIP
    torch: _C._dynamo.eval_frame._FrameExecStrategy _C._dynamo.eval_frame._set_lru_cache
    torch: _C._dynamo.eval_frame.set_code_exec_strategy _C._functorch.get_dynamic_layer_stack_depth
    torch: _C._functorch.get_inplace_requires_grad_allowed _C._functorch.is_batchedtensor
    torch: _C._functorch.is_functorch_wrapped_tensor _C._functorch.is_legacy_batchedtensor
    torch: _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth
    torch: _C._functorch.set_inplace_requires_grad_allowed _C._get_sdp_priority_order
    torch: _C._has_storage _C._is_fwd_grad_enabled _C._set_fwd_grad_enabled _C._set_grad_enabled
    torch: _C._nn.scaled_dot_product_attention _from_functional_tensor
    torch: _C._storage_id _VF _assert_async _check _check_tensor_all _grouped_mm
    torch.autograd: _is_checkpoint_valid
    torch._dispatch.python: enable_python_dispatcher no_python_dispatcher
    torch._dynamo: optimize
    torch._dynamo.config: assume_static_by_default automatic_dynamic_shapes capture_scalar_outputs
    torch._dynamo.config: patch reorderable_logging_functions
    torch._dynamo.convert_frame: ConvertFrame compile_lock._is_owned
    torch._dynamo.exc: BackendCompilerFailed InternalTorchDynamoError ObservedException
    torch._dynamo.exc: RestartAnalysis TensorifyScalarRestartAnalysis TorchRuntimeError Unsupported
    torch._dynamo.exc: unimplemented
    torch._dynamo.external_utils: __file__
    torch._dynamo.graph_bytecode_inputs: index_to_external_object_weakref
    torch._dynamo.guards: GuardBuilder.CONSTANT_MATCH GuardBuilder.SEQUENCE_LENGTH _get_closure_vars
    torch._dynamo.guards: install_guard
    torch._dynamo.pgo: FrameStateSizeEntry.make_scalar auto_dynamic process_automatic_dynamic
    torch._dynamo.source: AttrSource GlobalStateSource
    torch._dynamo.symbolic_convert: InstructionTranslator.current_tx
    torch._dynamo.trace_rules: check
    torch._dynamo.types: ConvertFrameReturn FrameAction.DEFAULT FrameAction.RUN_ONLY
    torch._dynamo.types: FrameAction.SKIP FrameExecStrategy
    torch._dynamo.utils: counters.clear counters.update get_metrics_context get_optimize_ddp_mode
    torch._dynamo.utils: proxy_args_kwargs
    torch._dynamo.variables: ConstantVariable.create ConstantVariable.is_literal SymNodeVariable
    torch._dynamo.variables: UnspecializedNNModuleVariable UserFunctionVariable
    torch._dynamo.variables: VariableTracker.build user_defined
    torch._dynamo.variables.builder: wrap_fx_proxy
    torch._dynamo.variables.ctx_manager: NullContextVariable
    torch._functorch._aot_autograd: graph_compile
    torch._functorch._aot_autograd.descriptors: PlainAOTInput SubclassGetAttrAOTInput
    torch._functorch._aot_autograd.descriptors: SubclassGetAttrAOTOutput SyntheticBaseAOTInput
    torch._functorch._aot_autograd.descriptors: ViewBaseAOTInput
    torch._functorch._aot_autograd.schemas: OutputType.alias_of_input
    torch._functorch._aot_autograd.schemas: OutputType.alias_of_intermediate_base_is_user_output
    torch._functorch._aot_autograd.schemas: OutputType.custom_function_view OutputType.is_input
    torch._functorch._aot_autograd.schemas: OutputType.non_alias OutputType.unsafe_view_alias
    torch._functorch.aot_autograd: aot_module_simplified
    torch._functorch.config: activation_memory_budget patch
    torch._guards: CompileContext.current_compile_id TracingContext.extract_stack TracingContext.get
    torch._higher_order_ops.auto_functionalize: auto_functionalized_v2_dense
    torch._higher_order_ops.triton_kernel_wrap: triton_kernel_wrapper_mutation
    torch._ops: HigherOrderOperator OpOverload OpOverloadPacket OperatorBase
    torch._prims_common: clone_preserve_strides compute_elementwise_output_strides
    torch._prims_common: is_contiguous_or_false is_non_overlapping_and_dense_or_false
    torch._prims_common: make_channels_last_strides_for make_contiguous_strides_for
    torch._prims_common: suggest_memory_format
    torch._subclasses: FakeTensor
    torch._subclasses.fake_tensor: FakeTensor unset_fake_temporarily
    torch._subclasses.functional_tensor: FunctionalTensor
    torch.autograd: Variable._execution_engine.queue_callback
    torch.autograd.forward_ad: _current_level
    torch.cuda: _is_in_bad_fork
    torch.fx._lazy_graph_module: _LazyGraphModule
    torch.fx.experimental.proxy_tensor: disable_proxy_modes_tracing get_proxy_mode get_proxy_slot
    torch.fx.experimental.sym_node: SymNode
    torch.fx.experimental.symbolic_shapes: guard_or_false
    torch.fx.experimental.symbolic_shapes: DimDynamic.DYNAMIC GuardOnDataDependentSymNode
    torch.fx.experimental.symbolic_shapes: PendingUnbackedSymbolNotFound ShapeEnv free_symbols
    torch.fx.experimental.symbolic_shapes: has_free_unbacked_symbols statically_known_true sym_eq
    torch.library: _impls
    torch.nn.parallel: DistributedDataParallel._get_active_ddp_module
    torch.utils._python_dispatch: TorchDispatchMode _disable_current_modes
    torch.utils._python_dispatch: is_traceable_wrapper_subclass
    torch.utils._pytree: tree_leaves tree_map_only
    torch.utils._sympy.functions: FloorDiv Identity Max Min Mod PowByNatural PythonMod
    torch.utils._sympy.printers: PythonPrinter
    """,
    patches=(
        Patch(
            "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
            "_capture.conversion:convert_frame",
            Scope.ALWAYS,
        ),
        Patch(_CALL_MODULE, "_capture.tracer.hooks:call_module"),
        Patch(_CALL_TORCH, "_capture.tracer.checks:call_torch"),
        Patch(_CALL_TORCH, "_capture.tracer.forks:call_torch"),
        Patch(
            f"{_VARIABLES}.misc:RandomVariable.call_method",
            "_capture.tracer.randomness:call_method",
        ),
        Patch(
            f"{_VARIABLES}.misc:RandomClassVariable.call_function",
            "_capture.tracer.randomness:construct",
        ),
        Patch(
            "torch._dynamo.output_graph:SubgraphTracer.create_proxy",
            "_capture.tracer.integers:create_proxy",
        ),
        Patch(
            "torch._dynamo.output_graph:SubgraphTracer.create_graph_input",
            "_compat.nodes:note_first_version",
        ),
        Patch(f"{_BUILDER}:VariableBuilder.wrap_symint", "_capture.tracer.integers:wrap_integer"),
        _for_old_releases("higher_order_ops:collect_intermediate_outputs", "collect_intermediates"),
        _for_old_releases(
            "higher_order_ops:AutogradFunctionApplyVariable.trace_forward_graph", "trace_forward"
        ),
        _for_old_releases("user_defined:UserDefinedClassVariable.var_getattr", "class_attribute"),
        _for_old_releases(
            "user_defined:UserDefinedObjectVariable.var_getattr", "guard_method", observes=True
        ),
        _for_old_releases(
            "nn_module:UnspecializedNNModuleVariable.call_function", "guard_forward", observes=True
        ),
        _for_old_releases("tensor:TensorVariable._method_register_hook", "register_hook"),
        _for_old_releases("optimizer:OptimizerVariable._set_capturable", "set_capturable"),
        _for_old_releases("optimizer:OptimizerVariable.call_method", "call_optimizer"),
        Patch(_CALL_TORCH, "_capture.tracer.streams:call_torch"),
        Patch(
            f"{_VARIABLES}.user_defined:UserDefinedClassVariable.call_function",
            "_capture.tracer.streams:call_class",
        ),
        Patch(
            f"{_VARIABLES}.streams:StreamContextVariable.enter",
            "_capture.tracer.streams:enter_stream",
        ),
        Patch(
            "torch._dynamo.output_graph:OutputGraph.create_proxy",
            "_capture.tracer.streams:check_node",
            observes=True,
        ),
        _for_weak_streams(f"{_BUILDER}:register_user_object", "register_object"),
        _for_weak_streams(
            "torch._dynamo.graph_bytecode_inputs:store_user_object_weakrefs",
            "store_objects",
            Scope.ALWAYS,
        ),
        _for_weak_streams("torch._guards:Guard.set_export_info", "describe_guard"),
        _for_weak_streams("torch._dynamo.guards:CheckFunctionManager.id_ref", "guard_identity"),
        Patch(
            "torch.autograd.graph:saved_tensors_hooks.__enter__",
            "_runtime.recomputation:note_hooks",
            Scope.ALWAYS,
            observes=True,
        ),
        Patch(
            "torch.autograd:_engine_run_backward",
            "_runtime.autograd_grad:run_backward",
            Scope.ALWAYS,
        ),
        Patch("torch.autograd:_engine_run_backward", "_lowering.tied_gradients:run_backward"),
    ),
    self_test="training_step",
)

FOREACH = Feature(
    "compiling in-place _foreach calls",
    "Graphs with such calls run eagerly",
    modules=("_capture.tracer.foreach",),
    uses="""
    torch._dynamo.variables: ListVariable TensorVariable
    torch._dynamo.variables.lists: BaseListVariable
    """,
    patches=(Patch(_CALL_TORCH, "_capture.tracer.foreach:call_torch"),),
    eager_calls=r"_foreach_\w+_(\.\w+)?",
)

UNIQUE = Feature(
    "compiling unique",
    "Graphs that call it run eagerly",
    modules=("_capture.tracer.unique",),
    patches=(Patch("torch._subclasses.fake_impls:_unique", "_capture.tracer.unique:predict"),),
    eager_calls=r"_?unique\w*(\.\w+)?",
)

SYMBOLIC_SIZES = Feature(
    "symbolic sizes in the first trace",
    "The first new batch size or length compiles again",
    modules=("_capture.tracer.sizes",),
    uses="""
    torch._dynamo.source: is_from_local_source
    torch.fx.experimental.symbolic_shapes: DimDynamic.DUCK DimDynamic.STATIC
    torch.fx.experimental.symbolic_shapes: StatelessSymbolicContext
    """,
    patches=(
        Patch(f"{_BUILDER}:_automatic_dynamic", "_capture.tracer.sizes:fix_gradient_buffer"),
        Patch(f"{_BUILDER}:_automatic_dynamic", "_capture.tracer.sizes:choose_dynamic_sizes"),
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
    """,
    patches=(
        Patch(
            "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
            "_capture.tracer.images:note_convolutions",
            observes=True,
        ),
        Patch(f"{_BUILDER}:_automatic_dynamic", "_capture.tracer.images:vary_together"),
        Patch("torch._C:_select_conv_backend", "_capture.tracer.images:without_guards"),
        Patch("torch._meta_registrations:div_rtn", "_capture.tracer.images:floor_divide"),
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
            f"{_VARIABLES}.misc:DebuggingVariable.call_function",
            "_capture.tracer.logs:call_function",
        ),
        Patch(
            f"{_VARIABLES}.misc:LoggingLoggerVariable.call_method",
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
        *_on_instructions("_IF_TRUE|_IF_FALSE|UNARY_NOT", "_capture.tracer.conditions:test_truth"),
        Patch(_CALL_TORCH, "_capture.tracer.conditions:call_torch"),
        Patch(_CALL_TENSOR, "_capture.tracer.conditions:call_method"),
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
    patches=_on_instructions(
        "BUILD_STRING", "_capture.tracer.messages:build_string", observes=True
    ),
)

COUNTERS = Feature(
    "making a counter on a module symbolic",
    "Each new value compiles again",
    patches=(Patch(f"{_BUILDER}:VariableBuilder._wrap", "_capture.tracer.integers:wrap_value"),),
    self_test="counters_on_modules",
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
        Patch(_CALL_TENSOR, "_capture.tracer.leaves:call_method"),
        Patch(_CALL_MODULE, "_capture.tracer.leaves:call_module"),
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
    patches=(Patch(_CALL_TENSOR, "_capture.tracer.to_list:call_method"),),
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
            f"{_TRANSLATOR}.setup_or_before_with",
            "_capture.tracer.default_device:begin_with",
            observes=True,
        ),
        Patch(_CALL_TORCH, "_capture.tracer.default_device:call_torch"),
        Patch(_CALL_TENSOR, "_capture.tracer.default_device:call_method", observes=True),
        Patch(
            f"{_VARIABLES}.higher_order_ops:AutogradFunctionApplyVariable.trace_backward_graph",
            "_capture.tracer.default_device:trace_backward",
        ),
    ),
)

WHOLE_STEP = Feature(
    "compiling backward and the update into one program",
    "backward breaks the graph, and optimizers take long to trace",
    modules=(
        "_capture.tracer.micro_batches",
        "_capture.tracer.steps",
        "_capture.tracer.updates",
        "_step",
    ),
    uses="""
    torch: Tensor._make_wrapper_subclass Tensor._use_count _C.DisableTorchFunction
    torch: _C._are_functorch_transforms_active _C._disabled_torch_function_impl
    torch: _C._dynamo.guards.TensorGuards _foreach_copy_
    torch._dynamo.exc: UnspecializeRestartAnalysis
    torch._dynamo.guards: GuardBuilder.ID_MATCH
    torch._dynamo.variables: BaseListVariable ConstDictVariable ListVariable TensorVariable
    torch._dynamo.variables: TupleVariable UserDefinedObjectVariable
    torch._dynamo.variables.base: AttributeMutationNew ValueMutationNew
    torch._dynamo.variables.functions: LocalGeneratorObjectVariable
    torch.amp.autocast_mode: _enter_autocast _exit_autocast
    torch.optim.optimizer: _global_optimizer_post_hooks _global_optimizer_pre_hooks
    """,
    patches=(
        Patch(_CALL_TENSOR, "_capture.tracer.steps:call_tensor_method", Scope.SHORTCUT),
        Patch(
            f"{_VARIABLES}.tensor:TensorVariable.dynamic_getattr",
            "_capture.tracer.steps:get_attribute",
            Scope.SHORTCUT,
        ),
        Patch(f"{_SIDE_EFFECTS}.store_attr", "_capture.tracer.steps:set_attribute", Scope.SHORTCUT),
        Patch(_CALL_MODULE, "_capture.tracer.micro_batches:call_module", Scope.SHORTCUT),
        Patch(_CALL_FUNCTION, "_capture.tracer.updates:call_function", Scope.SHORTCUT),
        Patch(
            f"{_VARIABLES}.optimizer:OptimizerVariable.graph_break_if_pending_mutation",
            "_capture.tracer.updates:init_group",
            Scope.SHORTCUT,
            observes=True,
        ),
        Patch(
            "torch._dynamo.decorators:mark_static_address",
            "_capture.tracer.updates:mark_static",
            Scope.SHORTCUT,
        ),
    ),
    self_test="whole_steps",
)

OPTIMIZERS = Feature(
    "its own tracing of optimizers",
    "Their steps are traced as torch writes them, with graph breaks",
    modules=("_capture.tracer.optimizers",),
    uses="""
    torch._dynamo.source: GradSource
    torch._dynamo.variables.optimizer: OptimizerVariable
    torch.optim.optimizer: _use_grad_for_differentiable
    """,
    patches=(
        Patch(_CALL_FUNCTION, "_capture.tracer.optimizers:call_function", Scope.SHORTCUT),
        Patch(_CALL_SKIPPED, "_capture.tracer.optimizers:call_skipped", Scope.SHORTCUT),
        Patch(
            f"{_VARIABLES}.optimizer:_is_static_for_cudagraphs",
            "_capture.tracer.optimizers:is_static",
        ),
        Patch(
            f"{_VARIABLES}.optimizer:OptimizerVariable.map_sources_and_install_guards",
            "_capture.tracer.optimizers:guard_shared_gradients",
        ),
        Patch(
            "torch._dynamo.side_effects:SideEffects.is_attribute_mutation",
            "_capture.tracer.optimizers:is_attribute_mutation",
        ),
        Patch(f"{_BUILDER}:make_dupe_guard", "_capture.tracer.optimizers:guard_duplicate"),
        Patch(
            f"{_BUILDER}:VariableBuilder.wrap_symfloat",
            "_capture.tracer.optimizers:expect_change",
            observes=True,
        ),
    ),
)

TOPK_COUNTS = Feature(
    "counting a router's choices in the graph",
    "bincount waits for the GPU",
    modules=("_capture.tracer.topk_counts",),
    patches=(
        Patch(_CALL_TORCH, "_capture.tracer.topk_counts:call_torch", Scope.SHORTCUT),
        Patch(_CALL_TENSOR, "_capture.tracer.topk_counts:call_method", Scope.SHORTCUT),
    ),
    self_test="counts_of_choices",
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
        Patch(_CALL_TORCH, "_capture.tracer.derivatives:call_torch"),
        Patch(
            f"{_VARIABLES}.ctx_manager:DualLevelContextManager.enter",
            "_capture.tracer.derivatives:enter_forward_mode",
            observes=True,
        ),
        Patch(f"{_BUILDER}:_automatic_dynamic", "_capture.tracer.derivatives:choose_sizes"),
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
        Patch(f"{_BUILDER}:VariableBuilder.wrap_module", "_capture.tracer.recurrent:allow_layers"),
        Patch(_CALL_TORCH, "_capture.tracer.recurrent:call_torch"),
        Patch(_CALL_FUNCTION, "_capture.tracer.recurrent:call_function"),
        Patch(_CALL_SKIPPED, "_capture.tracer.recurrent:call_skipped"),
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
        Patch(_CALL_FUNCTION, "_capture.tracer.scans:call_function"),
        Patch(
            f"{_VARIABLES}.higher_order_ops:_call_function_and_unflatten_output",
            "_capture.tracer.scans:call_operator",
        ),
        Patch(
            "torch._higher_order_ops.scan:materialize_as_graph",
            "_capture.tracer.scans:trace_backward_step",
            needed_before="2.16",
        ),
    ),
)

LIBRARIES = Feature(
    "its support for model libraries",
    "Their experts and output recorders break the graph, and their recurrences are unrolled",
    modules=("_integrations",),
    uses="""
    torch._dynamo.exc: UnspecializeRestartAnalysis
    torch._dynamo.guards: GuardBuilder.CLOSURE_MATCH
    torch._dynamo.variables: TensorVariable
    """,
    patches=(
        Patch(_CALL_FUNCTION, "_integrations.tracing:prepare_call"),
        Patch(_CALL_FUNCTION, "_integrations.tracing:break_at_image_loop"),
        Patch(
            "torch._dynamo.convert_frame:ConvertFrame.__call__",
            "_integrations.tracing:skip_image_loop",
        ),
        Patch(_CALL_FUNCTION, "_integrations.tracing:pack_images", Scope.SHORTCUT),
        Patch(_CALL_FUNCTION, "_integrations.tracing:replace_function", Scope.SHORTCUT),
        Patch(_CALL_FUNCTION, "_integrations.tracing:replace_recurrence", Scope.SHORTCUT),
        Patch(
            f"{_SIDE_EFFECTS}.store_attr",
            "_integrations.tracing:note_store",
            Scope.SHORTCUT,
            observes=True,
        ),
    ),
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
        Patch(_CALL_MODULE, "_capture.layers.stacks:call_module", Scope.SHORTCUT),
        Patch(f"{_TRANSLATOR}.step", "_capture.layers.stacks:step", Scope.SHORTCUT),
        Patch(
            f"{_VARIABLES}.tensor:TensorVariable.call_method",
            "_capture.layers.stacks:call_tensor_method",
            Scope.SHORTCUT,
        ),
        Patch(_CALL_TORCH, "_capture.layers.stacks:call_torch", Scope.SHORTCUT),
        Patch(
            f"{_VARIABLES}.higher_order_ops:CheckpointHigherOrderVariable.call_function",
            "_capture.layers.stacks:call_checkpoint",
            Scope.SHORTCUT,
        ),
        Patch(
            f"{_VARIABLES}.tensor:TensorVariable._method_register_hook",
            "_capture.layers.tensor_hooks:register",
            Scope.SHORTCUT,
        ),
        Patch(_CALL_FUNCTION, "_capture.layers.replayed_effects:call_function", Scope.SHORTCUT),
        Patch(
            f"{_BUILDER}:VariableBuilder.__call__",
            "_capture.layers.layer_guards:guard_alias",
            Scope.SHORTCUT,
            observes=True,
        ),
        Patch(
            f"{_SIDE_EFFECTS}.check_allowed_side_effect",
            "_capture.layers.effects:note_write",
            Scope.SHORTCUT,
            observes=True,
        ),
        Patch(
            f"{_SIDE_EFFECTS}.store_attr",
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
        Patch(_CALL_FUNCTION, "_capture.tracer.breaks:call_function"),
        Patch(f"{_TRANSLATOR}.log_graph_break", "_capture.tracer.breaks:log_graph_break"),
    ),
)

RECOMPILE_CAUSES = Feature(
    "finding the cause of a recompile",
    "Repeated compiles give no warning, and the report may name another guard",
    patches=(
        Patch(
            "torch._dynamo.convert_frame:get_and_maybe_log_recompilation_reasons",
            "_capture.recompiles:nearest_first",
        ),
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

OPTION_NAMES = Feature(
    "checking the names of Inductor's options",
    "A misspelt option is not reported",
    modules=("_compat.inductor",),
    uses="""
    torch._inductor.config: _config
    """,
    on_demand=True,
)

REPORT = Feature(
    "hotpass.explain",
    "Calling it raises",
    modules=("_report",),
    uses="""
    torch: _C.DispatchKey.CompositeExplicitAutograd
    torch._dynamo.eval_frame: OptimizedModule
    torch._subclasses.fake_tensor: FakeTensorMode
    """,
    on_demand=True,
)

CUDA_GRAPHS = Feature(
    "CUDA graphs",
    "Kernels are launched one by one",
    patches=tuple(
        Patch(
            f"torch._C:{name}",
            "_runtime.capturing:outside_captures",
            Scope.ALWAYS,
            is_for_gpus=True,
        )
        for name in ("_cuda_synchronize", "_cuda_emptyCache", "_accelerator_synchronizeDevice")
    ),
    on_demand=True,
)

SHARDING = Feature(
    "hotpass.shard",
    "Calling it raises",
    modules=("_distributed", "_distributed.api", "_integrations.sharding"),
    uses="""
    torch: _C.DisableTorchFunctionSubclass _C._distributed_c10d._resolve_process_group
    torch: _C.DispatchKey.Python _C._dispatch_keys _C._dispatch_keyset_full_after
    torch: _C._is_cow_tensor _chunk_cat _foreach_add_ _foreach_copy_ _lazy_clone
    torch._functorch._aot_autograd.descriptors: ForwardTokenAOTInput
    torch._guards: detect_fake_mode
    torch.distributed.device_mesh: DeviceMesh._concatenate
    torch.utils._python_dispatch: _get_current_dispatch_mode _pop_mode_temporarily
    torch.utils._pytree: tree_map
    """,
    patches=(
        Patch(
            "torch.autograd:_engine_run_backward", "_distributed.engine:run_backward", Scope.ALWAYS
        ),
    ),
    on_demand=True,
)

# Where several patch one function, the earlier wraps the later.
FLEX_ON_CPU = Feature(
    "training with flex attention on a CPU",
    "Torch refuses such a call, as it does in eager",
    modules=("_capture.tracer.flex",),
    patches=(Patch(_CALL_FUNCTION, "_capture.tracer.flex:call_function"),),
)

FEATURES = (
    COMPILER,
    DEFAULT_DEVICE,
    FOREACH,
    UNIQUE,
    DERIVATIVES,
    RECURRENT,
    SCANS,
    FLEX_ON_CPU,
    SYMBOLIC_SIZES,
    IMAGE_SIZES,
    LOGGING,
    LAYER_DROP,
    CONDITIONS,
    MESSAGES,
    COUNTERS,
    LEAVES,
    TO_LIST,
    WHOLE_STEP,
    OPTIMIZERS,
    TOPK_COUNTS,
    LIBRARIES,
    LAYER_REUSE,
    KNOWN_BREAKS,
    RECOMPILE_CAUSES,
    TRACE_CACHE,
    MEMOS,
    OPTION_NAMES,
    REPORT,
    CUDA_GRAPHS,
    SHARDING,
)


def is_tested(version: str) -> bool:
    """Whether torch of this version is a tested release or a patch of one, and not a nightly."""
    release = re.fullmatch(r"(\d+\.\d+)\.\d+(\+.*)?", version)
    return release is not None and release[1] in TESTED_RELEASES
