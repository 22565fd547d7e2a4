"""Which parts of the method pay: searches replayed on times that a GPU recorded."""
