"""Sends a call to its plan."""
