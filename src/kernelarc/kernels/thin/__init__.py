"""Matmuls of 1 to 16 rows, which take as long as their weights take to read."""
