"""The moves that put each kernel family in a graph. Every `Move` that a file here defines is part of the search."""
