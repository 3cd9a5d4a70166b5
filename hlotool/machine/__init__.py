"""Chips, slices, device placement and the compiler's flags. Reads no module."""
