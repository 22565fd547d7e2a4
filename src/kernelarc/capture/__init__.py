"""A Python callable and its examples as a problem."""
