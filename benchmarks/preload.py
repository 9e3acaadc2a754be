"""What the server does once, before it forks the workers. Nothing here may start CUDA."""

from __future__ import annotations

import torch
from triton.runtime.cache import triton_key

from benchmarks.peers.sglang_loader import plain_function

# SGLang and Humming mark functions for torch.compile, which nothing here uses. The first mark
# would import that compiler, which takes seconds in every worker.
torch.compiler.disable = torch.compiler.assume_constant_result = plain_function

triton_key()  # a digest of Triton's own files, which every process needs and then keeps
