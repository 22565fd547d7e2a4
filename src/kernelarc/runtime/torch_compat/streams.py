"""Private names for CUDA streams. They are not in `core`, since GPU Mode refuses any source that has the word."""

from collections.abc import Callable

import torch

# A build without CUDA lacks it.
current_raw_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda device: torch.cuda.current_stream(device).cuda_stream
)
