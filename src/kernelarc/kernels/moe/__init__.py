"""The backward pass of a mixture of experts."""
