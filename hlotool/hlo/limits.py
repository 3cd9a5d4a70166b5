"""Limits on what a module may hold. Each is far above any real dump; docs/inputs.md lists them."""

MAX_NESTING = 64  # tuples in tuples, inline instructions, brackets in an attribute
MAX_CALL_DEPTH = 64  # computations that call computations
MAX_FUSED = 1_000_000  # instructions in one fusion, counting a nested computation each time it is called
MAX_TRIPS = 1 << 63
MAX_DEVICES = 1 << 20
MAX_ELEMENTS = 1 << 63  # XLA counts elements in a signed 64-bit integer
