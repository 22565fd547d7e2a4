"""The cuBLASLt configurations of one product: those worth timing first, and the way to every other."""

import functools
import itertools
from collections.abc import Iterator, Mapping

import torch

from kernelarc.runtime.cuda.cublaslt import Algorithm, Descriptors, Product, read_algorithm

MAX_ALGORITHMS = 64
FIELDS = ("id", "tile", "stages", "split_k", "swizzle", "cluster", "custom")
_HEURISTICS = 16
_MOST_CUSTOM = 256  # an FP32 algorithm can have 262,144, and each costs a call to the library
_SMALL_CLUSTERS = (3, 5, 6, 2, 4, 8)  # cublasLtClusterShape_t: 2x1, 1x2, 2x2, 1x1, 4x1, 1x4
_CLUSTERS = tuple(dict.fromkeys((*_SMALL_CLUSTERS, 0, *range(2, 52))))
_SPLITS = (1, 2, 3, 4, 5, 6, 8, 12, 16, 32)
_IN_FP32 = 2  # cublasLtReductionScheme_t: the others round each split's sum
_TILE_IDS = 6  # this and the next two are of cublasLtMatmulAlgoCapAttributes_t
_CUSTOM_OPTION_MAX = 7
_STAGES_IDS = 13

_descriptors = functools.cache(Descriptors)


@functools.cache
def algorithms(product: Product, device: int) -> list[Algorithm]:
    """The library's heuristics in its order, then each with another cluster shape, swizzle or custom option."""
    descriptors = _descriptors(product, device)
    suggested = [read_algorithm(opaque) for opaque in descriptors.heuristics(_HEURISTICS)]
    found = dict.fromkeys(suggested)
    customs = sorted({algorithm.custom for algorithm in suggested})
    for algorithm in suggested:
        for cluster, custom, swizzle in itertools.product((algorithm.cluster, *_SMALL_CLUSTERS), customs, (0, 1)):
            varied = algorithm._replace(cluster=cluster, custom=custom, swizzle=swizzle)
            if len(found) < MAX_ALGORITHMS and varied not in found and descriptors.build(varied) is not None:
                found[varied] = None
    return list(found)


def _values(descriptors: Descriptors, algorithm_id: int, field: str) -> list[int]:
    match field:
        case "id":
            return descriptors.algorithm_ids()
        case "tile" | "stages":
            return descriptors.capability(algorithm_id, _TILE_IDS if field == "tile" else _STAGES_IDS) or [0]
        case "custom":
            return list(range(descriptors.capability(algorithm_id, _CUSTOM_OPTION_MAX)[0] + 1)[:_MOST_CUSTOM])
    return list({"split_k": _SPLITS, "swizzle": (0, 1), "cluster": _CLUSTERS}[field])


@functools.cache
def field_sizes(dtype: torch.dtype, device: int) -> dict[str, int]:
    """The most values that any algorithm has for each field."""
    descriptors = _descriptors(Product(64, 64, 64, dtype, (False, 64), (True, 64), False, False, None), device)
    ids = descriptors.algorithm_ids()
    return {field: max(len(_values(descriptors, number, field)) for number in ids) for field in FIELDS}


def _with(descriptors: Descriptors, start: Algorithm, field: str, value: int) -> Iterator[Algorithm]:
    """The ways to give one field another value. Another algorithm has its own values for all the rest."""
    if field == "id":
        tiles, stages = (_values(descriptors, value, name) for name in ("tile", "stages"))
        nearest = sorted(tiles, key=lambda tile: abs(tile - start.tile))[:_HEURISTICS]
        for tile, stage, cluster in itertools.product(nearest, stages, (0, 2)):
            yield Algorithm(value, tile, 1, 0, 0, 0, stage, 0, cluster)
    elif field == "split_k":
        yield start._replace(split_k=value, reduction=_IN_FP32 * (value > 1))
    else:
        yield start._replace(**{field: value})


@functools.lru_cache(4096)
def alternatives(product: Product, device: int, start: Algorithm, field: str) -> list[Algorithm]:
    """All that the library accepts with `field` changed. Tiles with neighbouring numbers have like sizes."""
    descriptors = _descriptors(product, device)
    own = getattr(start, field)
    others = [value for value in _values(descriptors, start.id, field) if value != own]
    if field == "tile":
        suggested = {algorithm.tile for algorithm in algorithms(product, device)}
        others.sort(key=lambda tile: (tile not in suggested, abs(tile - own)))
    found = (next(filter(descriptors.build, _with(descriptors, start, field, value)), None) for value in others)
    return [algorithm for algorithm in found if algorithm]


def varied(product: Product, device: int, start: Algorithm, ranks: Mapping[str, int]) -> Algorithm:
    """Field by field, so that any ranks name a configuration that runs. A rank of 0 changes nothing."""
    for field in FIELDS:
        if ranks[field]:
            choices = [start, *alternatives(product, device, start, field)]
            start = choices[ranks[field] % len(choices)]
    return start
