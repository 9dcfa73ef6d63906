"""Whether this process is one of a distributed job's."""

import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
