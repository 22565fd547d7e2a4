"""Tracing, graph rewrites, and recipes rendered as source."""
