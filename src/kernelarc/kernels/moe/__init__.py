"""A mixture of experts: its routing, its grouped products and its backward pass."""
