"""What a function's bytecode shows, on each supported release of Python."""

import dis
import sys
import types


def instructions_of(code: types.CodeType) -> list[dis.Instruction]:
    return [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]


def begins_except(instructions: list[dis.Instruction], k: int) -> bool:
    """Whether an `except` clause begins here, as opposed to the handler of `with` or `finally`."""
    if instructions[k].opname in ("CHECK_EXC_MATCH", "CHECK_EG_MATCH", "JUMP_IF_NOT_EXC_MATCH"):
        return True
    # A bare one drops the exception unseen, which in Python 3.10 is three values.
    if sys.version_info >= (3, 11):
        return instructions[k].opname == "POP_TOP" and instructions[k - 1].opname == "PUSH_EXC_INFO"
    drops = [i.opname for i in instructions[k : k + 3]] == ["POP_TOP"] * 3
    return drops and instructions[k].is_jump_target and instructions[k].starts_line is not None
