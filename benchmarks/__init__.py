"""Time to a checked answer, beside the peers. Run `python -m benchmarks --help`."""
