"""What the table of patches routes to the libraries' integrations."""

from hotpass._integrations.transformers import experts, problem_type, recorders

prepare_call = recorders.call_function
replace_function = experts.call_function
note_store = problem_type.note_store
