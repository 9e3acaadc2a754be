"""Compiling and launching kernels. Nothing here knows what a kernel computes."""
