"""Benchmarks: fp8kit and its peers, timed in one run, with every result checked."""
