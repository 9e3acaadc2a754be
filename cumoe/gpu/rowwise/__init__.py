"""The kernels that stream over rows: see kernels_cu/rowwise."""
