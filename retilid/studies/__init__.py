"""Grids of runs: what to compare, the jobs that it takes, and the table of their results."""
