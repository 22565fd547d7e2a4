"""Writes graphs as Python source, with the files that they need."""
