"""What the table of patches routes to the libraries' integrations."""

from hotpass._capture import sharded_models
from hotpass._integrations import deepspeed
from hotpass._integrations.transformers import experts, problem_type, recorders, stand_ins

sharded_models.REMEDIES.append(deepspeed.remedy)

prepare_call = recorders.call_function
replace_function = experts.call_function
replace_recurrence = stand_ins.call_function
note_store = problem_type.note_store
