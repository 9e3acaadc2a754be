"""Compiling, launching and replaying kernels. Nothing here knows what a kernel computes."""
