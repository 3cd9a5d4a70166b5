"""Presents results: for a terminal, or as JSON, HTML or a trace. Computes nothing."""
