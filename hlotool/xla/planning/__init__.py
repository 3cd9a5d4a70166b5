"""Lowers the step that a user's `build(mesh, ...)` gives, and partitions many such steps quickly."""
