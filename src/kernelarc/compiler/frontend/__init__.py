"""Traces a reference into graphs: at one shape, for a shape bucket, or with its backward pass."""
