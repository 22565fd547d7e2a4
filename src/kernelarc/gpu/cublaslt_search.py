"""The cuBLASLt algorithms worth timing for one product."""

import functools
import itertools

from kernelarc.gpu.cublaslt import Algorithm, Descriptors, Product, read_algorithm

MAX_ALGORITHMS = 64
_HEURISTICS = 16
_SMALL_CLUSTERS = (3, 5, 6, 2, 4, 8)  # cublasLtClusterShape_t: 2x1, 1x2, 2x2, 1x1, 4x1, 1x4


@functools.cache
def algorithms(product: Product, device: int) -> list[Algorithm]:
    """The library's heuristics in its order, then each with another cluster shape, swizzle or custom option."""
    descriptors = Descriptors(product, device)
    suggested = [read_algorithm(opaque) for opaque in descriptors.heuristics(_HEURISTICS)]
    found = dict.fromkeys(suggested)
    customs = sorted({algorithm.custom for algorithm in suggested})
    for algorithm in suggested:
        for cluster, custom, swizzle in itertools.product((algorithm.cluster, *_SMALL_CLUSTERS), customs, (0, 1)):
            varied = algorithm._replace(cluster=cluster, custom=custom, swizzle=swizzle)
            if len(found) < MAX_ALGORITHMS and varied not in found and descriptors.build(varied) is not None:
                found[varied] = None
    return list(found)
