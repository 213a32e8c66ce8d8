"""The workloads, observers and paired timing that the benchmarks share."""
