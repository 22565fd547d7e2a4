"""The moves that put each kernel family in a graph, with their knobs and priors."""
