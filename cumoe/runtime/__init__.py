"""Compiling kernels, preparing calls and launching them. It knows no kernel's job."""
