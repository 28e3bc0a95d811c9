"""Speed and memory, measured against a baseline in the same run. docs/benchmarks.md has the method and figures."""
