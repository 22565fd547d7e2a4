"""Finds the parts of a graph that one kernel could run."""
