"""The features that trace backward and optimizers."""

from hotpass._compat.features import Feature, Patch, Scope
from hotpass._compat.table.targets import (
    BUILDER,
    CALL_FUNCTION,
    CALL_MODULE,
    CALL_SKIPPED,
    CALL_TENSOR,
    SIDE_EFFECTS,
    VARIABLES,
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
    torch: Tensor._make_wrapper_subclass Tensor._use_count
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
        Patch(CALL_TENSOR, "_capture.tracer.steps:call_tensor_method", Scope.SHORTCUT),
        Patch(
            f"{VARIABLES}.tensor:TensorVariable.dynamic_getattr",
            "_capture.tracer.steps:get_attribute",
            Scope.SHORTCUT,
        ),
        Patch(f"{SIDE_EFFECTS}.store_attr", "_capture.tracer.steps:set_attribute", Scope.SHORTCUT),
        Patch(CALL_MODULE, "_capture.tracer.micro_batches:call_module", Scope.SHORTCUT),
        Patch(CALL_FUNCTION, "_capture.tracer.updates:call_function", Scope.SHORTCUT),
        Patch(
            f"{VARIABLES}.optimizer:OptimizerVariable.graph_break_if_pending_mutation",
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
        Patch(CALL_FUNCTION, "_capture.tracer.optimizers:call_function", Scope.SHORTCUT),
        Patch(CALL_SKIPPED, "_capture.tracer.optimizers:call_skipped", Scope.SHORTCUT),
        Patch(CALL_SKIPPED, "_capture.tracer.optimizers:skip_idle_hook", Scope.SHORTCUT),
        Patch(
            f"{VARIABLES}.optimizer:_is_static_for_cudagraphs",
            "_capture.tracer.optimizers:is_static",
        ),
        Patch(
            f"{VARIABLES}.optimizer:OptimizerVariable.map_sources_and_install_guards",
            "_capture.tracer.optimizers:guard_shared_gradients",
        ),
        Patch(
            "torch._dynamo.side_effects:SideEffects.is_attribute_mutation",
            "_capture.tracer.optimizers:is_attribute_mutation",
        ),
        Patch(f"{BUILDER}:make_dupe_guard", "_capture.tracer.optimizers:guard_duplicate"),
        Patch(
            f"{BUILDER}:VariableBuilder.wrap_symfloat",
            "_capture.tracer.optimizers:expect_change",
            observes=True,
        ),
    ),
)
