"""The rows that several suites have."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.suites.base import Row, part, together

SGLANG = ("sglang", "apache-tvm-ffi", "msgspec")  # every MoE peer takes its glue from here
DEEPGEMM = ("sgl-deep-gemm", "apache-tvm-ffi")
HUMMING = ("humming-kernels",)
VLLM = ("vllm",)
FLASHINFER = ("flashinfer-python", "apache-tvm-ffi", "nvidia-ml-py")
CUTE_DSL = ("nvidia-cutlass-dsl",)

TILES = [{"tile": 64}, {"tile": 128}]

OUR_MOE = Row("cumoe", "ours.moe")
OUR_MOE_AND_ROUTER = together(
    "{suite}: cumoe",
    OUR_MOE,
    part("cumoe router alone", "ours.routing"),
)
OUR_MMA_SYNC = Row("cumoe", "ours.moe", variants=[{"architecture": 80}])
OUR_GEMM = Row("cumoe", "ours.gemm")
SGLANG_MOE = Row(
    "SGLang Triton", "peers.sglang_triton.moe", SGLANG, "peers.sglang_triton.candidates",
    slow_to_compile=True,
)  # fmt: skip
SGLANG_ROUTER = part("SGLang router alone", "peers.glue.routing", SGLANG)
DEEPGEMM_MASKED = Row(
    "DeepGEMM masked", "peers.deepgemm.masked", DEEPGEMM + SGLANG, slow_to_compile=True,
    gigabytes=16,
)  # fmt: skip
DEEPGEMM_CONTIGUOUS = Row(
    "DeepGEMM contiguous", "peers.deepgemm.contiguous", DEEPGEMM + SGLANG, TILES,
    slow_to_compile=True,
)  # fmt: skip
HUMMING_INDEXED = Row("Humming indexed", "peers.humming.indexed", HUMMING + SGLANG)
HUMMING_GROUPED = Row("Humming grouped", "peers.humming.grouped", HUMMING + SGLANG)
HUMMING_GEMM = Row("Humming", "peers.humming.gemm", HUMMING)
MARLIN = Row("Marlin", "peers.marlin.moe", SGLANG)
MARLIN_INT4 = replace(MARLIN, process="Marlin INT4")  # one long build serves every INT4 suite
COLONELS = Row("Colonels", "peers.colonels.moe", FLASHINFER + SGLANG, "peers.colonels.candidates")
FROST = Row(
    "Frost", "peers.frost.moe", FLASHINFER + CUTE_DSL + SGLANG, "peers.frost.candidates",
    sizes=range(9),
)  # fmt: skip
CUTLASS = Row(
    "FlashInfer CUTLASS", "peers.flashinfer_cutlass.moe", FLASHINFER + SGLANG,
    "peers.flashinfer_cutlass.candidates",
)  # fmt: skip
CUTE_MOE = Row(
    "FlashInfer CuTe-DSL", "peers.flashinfer_cute.moe", FLASHINFER + CUTE_DSL + SGLANG,
    "peers.flashinfer_cute.candidates",
)  # fmt: skip
SMALL_BATCH = Row("FlashInfer small-batch", "peers.flashinfer_small.moe", FLASHINFER + SGLANG)
FLASHINFER_BF16 = [COLONELS, FROST, CUTLASS, CUTE_MOE]
TORCH_MOE = Row("torch._grouped_mm", "peers.pytorch.moe", SGLANG)
TRITON_KERNELS_TUNED = Row(
    "triton_kernels tuned", "peers.openai_triton.tuned", VLLM + SGLANG,
    "peers.openai_triton.candidates", slow_to_compile=True,
)  # fmt: skip
TRITON_KERNELS = together(
    "{suite}: triton_kernels",
    Row("triton_kernels stock", "peers.openai_triton.stock", VLLM),
    TRITON_KERNELS_TUNED,
)
