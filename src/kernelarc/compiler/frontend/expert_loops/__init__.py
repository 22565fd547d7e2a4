"""Traces a reference that loops over experts, as one pass over all the rows that its iterations select.

    for expert in range(len(weights)):                tokens, choices = the coordinates of all pairs
        tokens, choices = where(chosen == expert)     order, offsets = sort(chosen)
        y = x[tokens] @ weights[expert].T             y = grouped_linear(x[tokens], weights, offsets, order)
        out.index_add_(0, tokens, y)                  out += y.view(tokens, choices, -1).sum(1)

`recorder` runs the reference without data, and `answers` tells it that every expert has some rows. `replay` makes the
recorded calls again. It has `lanes` join the iterations, by rules that each hold for one operator, so a loop's body may
be any mixture of those. What the reference's Python does with a count cannot be seen, so the result is a guess, and
the guard decides.
"""
