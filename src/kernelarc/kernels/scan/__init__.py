"""Scans: the parts of a chunked scan, forward substitution, and a loop over time as one launch."""
