"""The verbs as kernels. Each has the signature of its namesake in `cumoe.reference`.

They take placeholders, and add launches to the program that is being prepared: see
`cumoe.runtime.builder`. The arguments are already checked; what is raised here is what only the GPU
cannot do.
"""
