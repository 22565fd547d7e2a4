"""Attention that trains: both passes, under any boolean mask and with dropout."""
