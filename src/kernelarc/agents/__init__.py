"""Agents propose candidates; they never judge."""
