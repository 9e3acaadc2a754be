"""How the GEMM wants its weights: aligned rows, tiled nibbles, and scales by column."""
