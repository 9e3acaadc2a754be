"""One vLLM engine. It is built in a process of its own, since `CUMOE_VLLM` holds for a process."""

import json
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch

from . import model


class Setup(NamedTuple):
    """`mode` is "eager", or "default": Inductor, with piecewise and full CUDA graphs."""

    scheme: str
    kernels: str
    mode: str

    def __str__(self) -> str:
        return "-".join(self)


class Case(NamedTuple):
    batch: int
    prompt: int
    new: int

    @property
    def tokens(self) -> int:
        """Those that count: the new ones, or in prefill the prompts'."""
        return self.batch * (self.new if self.new > 1 else self.prompt)


CASES = {
    "Batch 1": Case(1, 4, 64),
    "Batch 32": Case(32, 4, 64),
    "Batch 256": Case(256, 4, 44),
    "Prefill, 8 x 512": Case(8, 512, 1),
}
SCORED_PROMPTS = Case(32, 128, 1)
SCORED_STEPS = Case(1, 8, 16), Case(32, 8, 16), Case(256, 8, 16)

Scores = dict[str, dict[Any, float]]
"""For prefill and for decoding, log-probabilities by the request and the tokens up to their own."""

KV_BYTES_PER_LAYER = 1 << 25  # 16,384 tokens

_llm: Any = None


def prepare(setup: Setup, folder: Path) -> None:
    """All that takes no GPU memory. The engine's output goes to a log in `folder`."""
    log = os.open(folder / f"{setup}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ |= {
        "CUMOE_VLLM": str(int(setup.kernels == "cumoe")),
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    from vllm import LLM  # noqa: F401
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.base_loader import BaseModelLoader

    @register_model_loader("seeded")
    class Seeded(BaseModelLoader):
        def download_model(self, config: Any) -> None:
            pass

        def load_weights(self, module: torch.nn.Module, config: Any) -> None:
            model.fill(module, setup.scheme)


def start(setup: Setup, layers: int, folder: Path) -> str:
    """Returns the name of what runs the experts."""
    global _llm
    from vllm import LLM

    (home := folder / str(setup)).mkdir(exist_ok=True)
    (home / "config.json").write_text(json.dumps(model.config_of(setup.scheme, layers)))
    cases = [SCORED_PROMPTS, *SCORED_STEPS, *CASES.values()]
    batches = sorted({case.batch for case in cases if case.new > 1})
    graphs = {"compilation_config": {"cudagraph_capture_sizes": batches}}
    _llm = LLM(
        str(home),
        load_format="seeded",
        skip_tokenizer_init=True,
        attention_backend="TRITON_ATTN",
        max_model_len=max(case.prompt + case.new for case in cases),
        max_num_seqs=max(case.batch for case in cases),
        max_num_batched_tokens=max(case.batch * case.prompt for case in cases),
        enable_prefix_caching=False,
        kv_cache_memory_bytes=layers * KV_BYTES_PER_LAYER,
        gpu_memory_utilization=0.01,  # Beside the line above, only the least that must be free.
        kernel_config={"enable_jit_warmup": False, "enable_cutedsl_warmup": False},
        **({"enforce_eager": True} if setup.mode == "eager" else graphs),
    )
    [kernels] = _llm.apply_model(_expert_kernels)
    return str(kernels)


def _expert_kernels(module: Any) -> str:
    method = module.model.layers[0].mlp.experts.routed_experts.quant_method
    return "cumoe" if getattr(method, "experts", None) else str(method.experts_cls.__name__)


def _generate(case: Case, **options: Any) -> Any:
    from vllm import SamplingParams

    generator = torch.Generator().manual_seed(0)
    rows = torch.randint(model.VOCABULARY, (case.batch, case.prompt), generator=generator)
    sampling = SamplingParams(temperature=0, max_tokens=case.new, ignore_eos=True, **options)
    prompts = [{"prompt_token_ids": row} for row in rows.tolist()]
    return _llm.generate(prompts, sampling, use_tqdm=False)


def refill(scheme: str) -> None:
    """Give a BF16 engine the values of another scheme's weights, or its own again."""
    _llm.apply_model(lambda module: model.fill(module, scheme))


def log_probabilities() -> Scores:
    """Of prompts, and of greedy tokens."""
    scores: Scores = {"prefill": {}, "decode": {}}
    for row, output in enumerate(_generate(SCORED_PROMPTS, prompt_logprobs=0)):
        scores["prefill"] |= _by_history(row, output.prompt_token_ids, output.prompt_logprobs)
    for case in SCORED_STEPS:
        for row, output in enumerate(_generate(case, logprobs=0)):
            [new] = output.outputs
            scores["decode"] |= _by_history((case, row), new.token_ids, new.logprobs)
    return scores


def _by_history(request: Any, tokens: list[int], scores: Any) -> dict[Any, float]:
    """The first token of a prompt has no score, and the first new one comes from prefill."""
    return {
        (request, *tokens[: i + 1]): scores[i][tokens[i]].logprob for i in range(1, len(tokens))
    }


def tokens_per_second(case: Case) -> float:
    started = time.perf_counter()
    _generate(case)
    return case.tokens / (time.perf_counter() - started)
