"""The moves that belong to no kernel family."""
