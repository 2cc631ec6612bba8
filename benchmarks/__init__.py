"""Speed and memory, measured by `python -m benchmarks`. docs/speed.md has the results."""
