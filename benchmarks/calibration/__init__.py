"""The parts of `benchmarks/accuracy.py`: one module for each body of measurements."""
