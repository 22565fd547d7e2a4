"""Imports the source files that an export holds."""
