"""Real servers, and a proxy in front of them, for the tests and the benchmarks."""
