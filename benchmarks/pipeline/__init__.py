"""The parts of `python -m benchmarks.end_to_end`."""
