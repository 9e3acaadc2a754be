"""The verbs in plain NumPy and float32: what runs on the CPU, and what the kernels must match.

Each takes NumPy arrays that its namesake in `cumoe.verbs` has checked, and fills `out`.
"""
