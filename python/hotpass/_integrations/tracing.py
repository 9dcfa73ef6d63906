"""What the table of patches routes to the libraries' integrations."""

from hotpass._capture import sharded_models
from hotpass._integrations import bitsandbytes, deepspeed, stand_ins, trl
from hotpass._integrations.transformers import (
    experts,
    image_grids,
    packed_images,
    problem_type,
    recorders,
)
from hotpass._lowering.substitutes import SUBSTITUTES

sharded_models.REMEDIES.append(deepspeed.remedy)
SUBSTITUTES.update(bitsandbytes.SUBSTITUTES)

prepare_call = recorders.call_function
replace_function = experts.call_function
use_stand_in = stand_ins.call_function
replace_head = trl.call_apply
note_store = problem_type.note_store
break_at_image_loop = image_grids.call_function
skip_image_loop = image_grids.convert_frame
pack_images = packed_images.call_function
