"""The private name through which the ranks of a distributed job find one another."""

from torch import distributed


def store_of_ranks() -> "distributed.Store | None":
    """Returns the key-value store of the default process group, if there is one of several ranks."""
    if not (distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1):
        return None
    return distributed.distributed_c10d._get_default_store()
