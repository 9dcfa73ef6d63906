"""Every private name of torch's that Hotpass uses, and every function that it patches, by feature.

To add a row, put it in the file for its subject, with the modules that only it needs, and add it to
`FEATURES`. tests/python/test_compat.py prints the lines that `uses` lacks. Other modules import
what `COMPILER` lists, and the row of a feature leaves that out.
"""

import re

from hotpass._compat.table.compiler import COMPILER
from hotpass._compat.table.operators import (
    DEFAULT_DEVICE,
    DERIVATIVES,
    FLEX_ON_CPU,
    FOREACH,
    LEAVES,
    LIBRARIES,
    RECURRENT,
    SCANS,
    TO_LIST,
    TOPK_COUNTS,
    UNIQUE,
)
from hotpass._compat.table.services import (
    CUDA_GRAPHS,
    OPTION_NAMES,
    RECOMPILE_CAUSES,
    REPORT,
    SHARDING,
)
from hotpass._compat.table.start import KNOWN_BREAKS, LAYER_REUSE, MEMOS, TRACE_CACHE
from hotpass._compat.table.steps import OPTIMIZERS, WHOLE_STEP
from hotpass._compat.table.values import (
    CONDITIONS,
    COUNTERS,
    IMAGE_SIZES,
    LAYER_DROP,
    LOGGING,
    MESSAGES,
    SYMBOLIC_SIZES,
)

TESTED_RELEASES = ("2.11", "2.16")

# Where several patch one function, the earlier wraps the later.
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
