"""Notes in a trace which line of the reference made each call. Only a site's reference needs that."""

import inspect
import linecache
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.fx import traceback
from torch.overrides import TorchFunctionMode

SOURCE_LINE = "stack_trace"  # FX's own key in a node's `meta`
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
_LONGEST = 200


def _line_of_the_caller() -> str:
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if not frame:
        return ""
    place = inspect.getframeinfo(frame, context=0)
    last = place.positions and place.positions.end_lineno
    lines = linecache.getlines(place.filename)[place.lineno - 1 : last or place.lineno]
    return " ".join("".join(lines).split())[:_LONGEST]


class _NotingLines(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        traceback.set_stack_trace([_line_of_the_caller()])
        return func(*args, **kwargs or {})


def noting_lines(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with traceback.preserve_node_meta(), _NotingLines():
            return function(*inputs)

    return run
