"""Imports graphs that were written for something else."""
