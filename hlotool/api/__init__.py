"""Wires the parts together: load, prepare, then estimate or optimize."""
