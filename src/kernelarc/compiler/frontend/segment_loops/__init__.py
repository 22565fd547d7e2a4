"""Traces a reference that loops over the segments of a ragged batch, as one pass over all rows.

    for start, end in pairwise(offsets.tolist()):     q = rotated(q)
        scores = rotated(q[start:end]) @ k[...].T     out, lse = ragged_attention(q, k, v, offsets)
        out[start:end] = scores.softmax(-1) @ v[...]

`recorder` runs the reference without data, on offsets that `offsets` makes up. Those are so large that every number
shows which segment it belongs to, so the loop's body is recorded once, with lengths as symbols. `replay` then makes
each call for all segments together. `rows` has the rules for what works row by row. What has a number for each pair of
rows is never made: `pairs` follows it as a formula, until a sum over one side makes it a kernel's call.

A branch on a length is taken as for a long segment, so the result is a guess, which the guard must confirm.
"""
