"""Chooses each next token of a language model on the device."""
