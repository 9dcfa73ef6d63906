"""The features around the compiler: its report, its options, CUDA graphs and sharding."""

from hotpass._compat.features import Feature, Patch, Scope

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
