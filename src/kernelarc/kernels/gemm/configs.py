"""The knobs of the Triton GEMM, and which settings a card can hold."""

import torch

from kernelarc.kernels.gemm.triton_gemm import Config

# block_m, block_n, block_k, stages, warps: the usual winners, from large products down to thin ones.
_TILES_16_BIT = [(128, 256, 64, 3, 8), (128, 128, 64, 4, 4), (64, 128, 64, 5, 4), (128, 256, 64, 4, 8)]
_TILES_16_BIT += [(128, 128, 64, 5, 8), (64, 256, 64, 4, 4), (64, 64, 128, 4, 4), (16, 64, 128, 4, 4)]
_TILES_32_BIT = [(32, 32, 32, 3, 4), (16, 32, 128, 6, 4), (64, 64, 32, 3, 4), (16, 32, 64, 3, 2), (128, 64, 32, 3, 4)]
_TILES_32_BIT += [(16, 16, 64, 3, 1)]
_MAX_ACCUMULATORS = 128  # a thread has 255 registers, and its epilogue needs the rest


def knob_values(dtypes: set[torch.dtype], schedules: list[str]) -> dict[str, list[int | str]]:
    fp32 = torch.float32 in dtypes
    values: dict[str, list[int | str]] = {
        "block_m": [16, 32, 64, 128] if fp32 else [16, 32, 64, 128, 256],
        "block_n": [16, 32, 64, 128] if fp32 else [32, 64, 128, 256],
        "block_k": [16, 32, 64, 128] if fp32 else [32, 64, 128, 256],
        "stages": [2, 3, 4, 5, 6, 8],
        "warps": [1, 2, 4, 8] if fp32 else [4, 8],
        "group_m": [1, 4, 8, 16],
        "schedule": list(schedules),
    }
    if fp32:
        values["precision"] = ["ieee", "tf32x3"]
    return values


def usual_configs(dtypes: set[torch.dtype], schedules: list[str]) -> list[Config]:
    fp32 = torch.float32 in dtypes
    return [
        Config(*tile, group_m=8, schedule=schedule, precision=precision)
        for tile in (_TILES_32_BIT if fp32 else _TILES_16_BIT)
        for schedule in schedules
        for precision in (("tf32x3", "ieee") if fp32 else ("ieee",))
    ]


def fits(config: Config, products: int, operand_bytes: int, out_bytes: int, shared_memory: int) -> bool:
    columns = products * config.block_n
    accumulators = config.block_m * columns // (32 * config.warps)
    pipeline = config.stages * (config.block_m + columns) * config.block_k * operand_bytes
    # A persistent kernel's epilogue cannot reuse the pipeline's buffers: the next tile is loading into them.
    tile = config.block_m * config.block_n * out_bytes
    staging = {"tiled": 0, "persistent": min(tile, 32 << 10), "tma": tile}[config.schedule]
    narrowest = 32 if config.schedule == "tma" else 16
    in_registers = 2 <= accumulators <= _MAX_ACCUMULATORS
    return config.block_n >= narrowest and in_registers and pipeline + staging + 1024 <= shared_memory
