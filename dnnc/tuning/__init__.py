"""Finds the fastest config of a kernel by timing, and remembers it."""
