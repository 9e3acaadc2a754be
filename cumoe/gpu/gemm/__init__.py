"""The GEMM kernels from the host: their configuration, their operands and their launch."""
