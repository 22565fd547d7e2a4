"""What the backend does for a graph that needs gradients. See docs/training.md."""
