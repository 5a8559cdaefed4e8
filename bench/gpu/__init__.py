"""`make gpu-check`: parity, sanitizers, a launch sweep and benchmarks on a real GPU."""
