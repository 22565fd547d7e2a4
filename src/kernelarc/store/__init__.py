"""The campaign folder."""
