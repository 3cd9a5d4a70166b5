"""Kernels against their measured times."""
