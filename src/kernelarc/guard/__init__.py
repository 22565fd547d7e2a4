"""The only source of verdicts and timings."""
