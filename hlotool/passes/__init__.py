"""Rewrites of a module, one pass a file, and the manager that runs them."""
