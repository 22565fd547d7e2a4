"""The options with which Inductor keeps the reference's results, for both ways in which a plan runs it."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from .persistent_reduction import WHOLE_ROWS, holding_rows


def safe_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Those of `options` that are Inductor's own, and those that it always gets."""
    from .passes import AfterPatterns, BeforePatterns  # slow to import, and a built library needs neither

    own = {name: value for name, value in (options or {}).items() if name != WHOLE_ROWS}
    return own | {
        # It can leave a result unwritten, from torch 2.10 to 2.13 at least: github.com/pytorch/pytorch/issues/193061
        "triton.mix_order_reduction": False,
        "joint_custom_pre_pass": BeforePatterns(),
        "post_grad_custom_post_pass": AfterPatterns(),
    }


def safe_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments of `torch.compile`, with the safe options. Only the baseline is `stock`, and has none."""
    if settings.get("stock"):
        return {name: value for name, value in settings.items() if name != "stock"}
    return {**settings, "options": safe_options(settings.get("options"))}


@contextlib.contextmanager
def compiling_with(options: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Gives the options for Inductor, which must compile within this block."""
    elements = options.get(WHOLE_ROWS)
    with holding_rows(elements) if elements else contextlib.nullcontext():
        yield safe_options(options)
