"""Traces one turn of a long loop over time, where a graph of all turns would take minutes or be too large.

`tape` runs the whole reference without data, which is quick. `periods` finds the stretches of that tape that repeat,
and checks every turn of them. `replay` makes the tape's calls with one turn for each such loop, between marks, and
`tracing` puts a kernel in the place of what lies between those.
"""
