"""Compiling and launching kernels, memory limits, progress, warnings and counters."""
