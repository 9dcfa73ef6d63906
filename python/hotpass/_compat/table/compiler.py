"""What compiling itself needs."""

from hotpass._compat.features import Feature, Patch, Scope
from hotpass._compat.table.targets import (
    BUILDER,
    CALL_MODULE,
    CALL_TENSOR,
    CALL_TORCH,
    SIDE_EFFECTS,
    VARIABLES,
)


def _for_old_releases(target: str, correction: str, *, observes: bool = False) -> Patch:
    extension = f"_capture.tracer.old_releases:{correction}"
    return Patch(f"{VARIABLES}.{target}", extension, observes=observes, needed_before="2.16")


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
    torch: _C.DisableTorchFunction _C._current_autograd_node
    torch: _C._current_graph_task_id _C._dispatch_has_kernel _C._len_torch_dispatch_stack
    torch: _C._dynamo.eval_frame._FrameAction.DEFAULT _C._dynamo.eval_frame._FrameAction.SKIP
    torch: _C._dynamo.eval_frame._FrameExecStrategy _C._dynamo.eval_frame._set_lru_cache
    torch: _C._dynamo.eval_frame.set_code_exec_strategy _C._functorch.get_dynamic_layer_stack_depth
    torch: _C._functorch.get_inplace_requires_grad_allowed _C._functorch.is_batchedtensor
    torch: _C._functorch.is_functorch_wrapped_tensor _C._functorch.is_legacy_batchedtensor
    torch: _C._functorch.pop_dynamic_layer_stack_and_undo_to_depth
    torch: _C._functorch.set_inplace_requires_grad_allowed _C._get_sdp_priority_order
    torch: _C._has_storage _C._is_fwd_grad_enabled _C._set_fwd_grad_enabled _C._set_grad_enabled
    torch: _C._exit_dual_level _C._nn.scaled_dot_product_attention _from_functional_tensor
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
    torch._dynamo.guards: GuardBuilder.DUPLICATE_INPUT GuardBuilder.HASATTR install_guard
    torch._dynamo.guards: GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT
    torch._dynamo.pgo: FrameStateSizeEntry.make_scalar auto_dynamic process_automatic_dynamic
    torch._dynamo.source: AttrSource ChainedSource GlobalSource GlobalStateSource
    torch._dynamo.source: is_from_global_source is_from_local_source
    torch._dynamo.symbolic_convert: InstructionTranslator.current_tx
    torch._dynamo.trace_rules: check
    torch._dynamo.types: ConvertFrameReturn FrameAction.DEFAULT FrameAction.RUN_ONLY
    torch._dynamo.types: FrameAction.SKIP FrameExecStrategy
    torch._dynamo.utils: counters.clear counters.update get_metrics_context get_optimize_ddp_mode
    torch._dynamo.utils: orig_code_map proxy_args_kwargs
    torch._dynamo.variables: ConstantVariable.create ConstantVariable.is_literal SymNodeVariable
    torch._dynamo.variables: UnspecializedNNModuleVariable UserFunctionVariable
    torch._dynamo.variables: BaseListVariable ConstDictVariable SetVariable
    torch._dynamo.variables: UserDefinedClassVariable UserDefinedObjectVariable
    torch._dynamo.variables: VariableTracker.build user_defined
    torch._dynamo.variables.base: AttributeMutationExisting ValueMutationExisting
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
        Patch(CALL_MODULE, "_capture.tracer.hooks:call_module"),
        Patch(f"{BUILDER}:make_dupe_guard", "_capture.tracer.guards:guard_same_object"),
        *(
            Patch(target, f"_capture.tracer.state:{observer}", observes=True)
            for target, observer in (
                (f"{SIDE_EFFECTS}.store_attr", "store_attribute"),
                (f"{VARIABLES}.tensor:TensorVariable.method_attr__version", "read_version"),
                (f"{VARIABLES}.tensor:TensorVariable.method_attr_grad_fn", "read_history"),
                ("torch._dynamo.output_graph:OutputGraph.call_user_compiler", "guard_objects"),
            )
        ),
        Patch(
            f"{VARIABLES}.functions:WrapperUserFunctionVariable.call_function",
            "_capture.tracer.state:call_cached",
        ),
        Patch(f"{BUILDER}:VariableBuilder._wrap", "_capture.tracer.state:wrap_value"),
        Patch(
            f"{VARIABLES}.tensor:NumpyNdarrayVariable.__init__",
            "_capture.tracer.numpy_scalars:note_array",
        ),
        Patch(
            "torch._dynamo.output_graph:SubgraphTracer.create_proxy",
            "_capture.tracer.numpy_scalars:create_proxy",
        ),
        Patch(CALL_TORCH, "_capture.tracer.checks:call_torch"),
        Patch(CALL_TORCH, "_capture.tracer.handlers:call_torch", observes=True),
        Patch(CALL_TENSOR, "_capture.tracer.handlers:call_method", observes=True),
        Patch(CALL_TORCH, "_capture.tracer.forks:call_torch"),
        Patch(CALL_TORCH, "_capture.tracer.autocast:call_torch"),
        Patch(
            f"{VARIABLES}.misc:RandomVariable.call_method",
            "_capture.tracer.randomness:call_method",
        ),
        Patch(
            f"{VARIABLES}.misc:RandomClassVariable.call_function",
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
        Patch(f"{BUILDER}:VariableBuilder.wrap_symint", "_capture.tracer.integers:wrap_integer"),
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
        _for_old_releases(
            "user_defined:UserDefinedObjectVariable.var_getattr", "guard_lookup", observes=True
        ),
        _for_old_releases(
            "misc:PythonModuleVariable.call_obj_hasattr", "guard_presence", observes=True
        ),
        _for_old_releases(
            "dicts:ConstDictVariable.getitem_const_raise_exception_if_absent",
            "guard_missing_key",
            observes=True,
        ),
        _for_old_releases("builder:VariableBuilder.wrap_listlike", "keep_maxlen"),
        Patch(
            "torch.fx.experimental.proxy_tensor:_build_proxy_for_sym_expr",
            "_capture.tracer.old_releases:rebuild_size",
            needed_before="2.16",
        ),
        _for_old_releases("tensor:TensorVariable._method_register_hook", "register_hook"),
        _for_old_releases("optimizer:OptimizerVariable._set_capturable", "set_capturable"),
        _for_old_releases("optimizer:OptimizerVariable.call_method", "call_optimizer"),
        Patch(
            "torch._dynamo.guards:GuardBuilder.EQUALS_MATCH",
            "_capture.tracer.old_releases:guard_sign_of_zero",
            observes=True,
            needed_before="2.16",
        ),
        Patch(CALL_TORCH, "_capture.tracer.streams:call_torch"),
        Patch(
            f"{VARIABLES}.user_defined:UserDefinedClassVariable.call_function",
            "_capture.tracer.streams:call_class",
        ),
        Patch(
            f"{VARIABLES}.streams:StreamContextVariable.enter",
            "_capture.tracer.streams:enter_stream",
        ),
        Patch(
            "torch._dynamo.output_graph:OutputGraph.create_proxy",
            "_capture.tracer.streams:check_node",
            observes=True,
        ),
        _for_weak_streams(f"{BUILDER}:register_user_object", "register_object"),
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
            "torch.autograd.graph:saved_tensors_hooks.__enter__",
            "_runtime.backward_pass:enter_saved_tensor_hooks",
            Scope.ALWAYS,
        ),
        Patch(
            "torch.autograd:_engine_run_backward",
            "_runtime.autograd_grad:run_backward",
            Scope.ALWAYS,
        ),
        Patch(
            "torch.autograd:_engine_run_backward",
            "_runtime.backward_pass:run_backward",
            Scope.ALWAYS,
        ),
        *(
            Patch(f"torch:Tensor.{name}", "_runtime.backward_pass:register_hook", Scope.ALWAYS)
            for name in ("register_hook", "register_post_accumulate_grad_hook")
        ),
        Patch("torch.autograd:_engine_run_backward", "_lowering.tied_gradients:run_backward"),
        Patch("torch:Tensor.register_hook", "_lowering.tied_gradients:register_hook"),
    ),
    self_test="training_step",
)
