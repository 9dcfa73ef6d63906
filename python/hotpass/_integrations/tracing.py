"""What the table of patches routes to the libraries' integrations."""

from hotpass._integrations.transformers import experts, recorders

prepare_call = recorders.call_function
replace_function = experts.call_function
replace_operator = experts.call_torch
