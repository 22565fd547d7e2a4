"""Batched Householder QR for Hopper. `householder.py` is the entry point, and docs/qr.md explains the method."""
