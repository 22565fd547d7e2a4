"""The sizes that vary in a pass. Moves see symbols of their own, so their questions add no guard to Dynamo's graph."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from kernelarc.compiler.ir import Untraceable, is_symbolic
from kernelarc.compiler.symbolic import GuardedSizes, tuned
from kernelarc.runtime.torch_compat.core import detect_fake_mode, pytree

_MOST = 1 << 48  # for a size that has no upper limit


class PassSizes:
    def __init__(self, fakes: Sequence[Any]) -> None:
        """`fakes` are all values of the pass. Raises Untraceable unless they are plain, or have plain symbols."""
        leaves = pytree.tree_leaves(fakes)
        varying = list(filter(is_symbolic, leaves))
        if any(isinstance(leaf, torch.SymFloat | torch.SymBool) for leaf in leaves) or free_unbacked_symbols(varying):
            raise Untraceable("it computes with a float that varies, or with sizes that depend on data")
        self.own: GuardedSizes | None = None
        if not varying:
            return
        mode: Any = detect_fake_mode(leaves)
        symbols = sorted(free_symbols(varying), key=str)
        ranges = [mode.shape_env.var_to_range[symbol] for symbol in symbols]
        limits = {
            str(one): (int(max(ends.lower, -_MOST)), int(min(ends.upper, _MOST)))
            for one, ends in zip(symbols, ranges, strict=True)
        }
        self.own = GuardedSizes(limits, [tuned(mode.shape_env.create_symintnode(one, hint=None)) for one in symbols])
        self.own.is_tracing = False
        self._ours = dict(zip(symbols, self.own.symbols, strict=True))

    def hollow(self, fake: Any) -> Any:
        """Returns a value of the pass as moves see it: on the meta device, and with our symbols."""
        if isinstance(fake, list | tuple):
            return list(map(self.hollow, fake))
        if isinstance(fake, torch.SymInt):
            return self.own.size(fake.node.expr.xreplace(self._ours)) if self.own else int(fake)
        if not isinstance(fake, Tensor):
            return fake
        shape = self.hollow(fake.shape)
        strides = self.hollow(fake.stride())
        with self.own.fake_mode if self.own and is_symbolic(fake) else contextlib.nullcontext():
            return torch.empty_strided(shape, strides, dtype=fake.dtype, device="meta")

    def expression_of(self, size: torch.SymInt) -> Any:
        """Returns one of our sizes in the pass's symbols."""
        return size.node.expr.xreplace({ours: theirs for theirs, ours in self._ours.items()})
