"""vLLM with and without cumoe: `python -m benchmarks.vllm`. The method is in docs/vllm.md.

model     the random model, in each scheme
engine    one vLLM engine, in a process of its own
pool      those processes, and the GPU memory that they share
__main__  which engines run when, and the tables
"""
