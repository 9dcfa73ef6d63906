"""The functions of Dynamo's that several features patch."""

import dis
import re

from hotpass._compat.features import Patch

VARIABLES = "torch._dynamo.variables"
BUILDER = f"{VARIABLES}.builder"
CALL_FUNCTION = f"{VARIABLES}.functions:BaseUserFunctionVariable.call_function"
CALL_MODULE = f"{VARIABLES}.nn_module:UnspecializedNNModuleVariable.call_function"
CALL_SKIPPED = f"{VARIABLES}.functions:SkipFunctionVariable.call_function"
CALL_TENSOR = f"{VARIABLES}.tensor:TensorVariable.call_method"
CALL_TORCH = f"{VARIABLES}.torch:TorchInGraphFunctionVariable.call_function"
SIDE_EFFECTS = "torch._dynamo.side_effects:SideEffects"
TRANSLATOR = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"


def on_instructions(names: str, extension: str, *, observes: bool = False) -> tuple[Patch, ...]:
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
