"""What a forward pass saves, and what the backward pass computes again instead."""

from kernelarc.compiler.move import Move, each_alone

SAVED = "saved"
SHARES = (0.5, 0.25, 0.0)  # of the memory that the quickest division saves, beyond the inputs

# The two passes are divided before any move, so the space holds a form for each share, and picks it by this knob.
RECOMPUTE = Move(
    "recompute",
    "the forward pass saves less, and the backward pass computes the rest again",
    lambda program, _: program.is_backward,
    knobs=lambda _: {SAVED: SHARES},
    priors=lambda _: each_alone({SAVED: SHARES}),
)
