"""An exported decoder block at ten lengths that were never tuned, beside `torch.compile(dynamic=True)`."""

import copy
import functools
import importlib
import statistics
import sys

import torch
from common import Setting, relative_error

import kernelarc


@torch.no_grad()
def main(arguments=None):
    setting = Setting(__doc__, arguments)
    block = setting.block().eval()
    longest = 40 if setting.tiny else 8192
    lengths = (
        (3, 5, 6, 11, 14, 17, 22, 29, 34, 39) if setting.tiny else (3, 19, 50, 90, 333, 700, 1500, 2900, 5000, 8000)
    )

    example = setting.block_inputs(1, 20 if setting.tiny else 512)
    result = kernelarc.optimize(block, example, dynamic={"seq": (1, longest)}, **setting.search)
    folder = result.export(result.folder.parent / "fast_block")

    sys.path.append(str(folder.parent))
    package = importlib.import_module("fast_block")
    contenders = {"ours": package.apply(copy.deepcopy(block)), "compiled": torch.compile(block, dynamic=True)}
    ratios = []
    errors = []
    print(f"On {setting.card}:")
    for length in lengths:
        inputs = setting.block_inputs(1, length)
        seconds = setting.seconds({name: functools.partial(call, **inputs) for name, call in contenders.items()}, 30)
        ratios.append(seconds["compiled"] / seconds["ours"])
        errors.append(relative_error(contenders["ours"](**inputs), block(**inputs)))
        print(f"{length:>6}: {seconds['ours'] * 1e6:7.0f} us, {ratios[-1]:.2f}x torch.compile, off by {errors[-1]:.2%}")
    print(f"{statistics.geometric_mean(ratios):.2f}x in geometric mean; {package.fallbacks()} calls fell back.")
    return result, max(errors)


if __name__ == "__main__":
    main()
