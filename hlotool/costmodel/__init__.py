"""Module and machine to an estimate: work, bandwidth and latency on named resources."""
