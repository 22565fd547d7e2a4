"""Attention and its gradients over sequences of different lengths, which lie end to end."""
