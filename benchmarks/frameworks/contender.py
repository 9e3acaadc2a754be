"""One model of `whole_model`, in a process of its own, and what is measured on it."""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from operator import truediv
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from transformers import AutoModelForCausalLM, CompileConfig, PreTrainedModel, Qwen3_5MoeTextConfig

import cumoe
from cumoe.interop.transformers import from_pretrained
from cumoe.interop.transformers.loading import compile_ahead
from cumoe.interop.transformers.modules import Block, Linear
from cumoe.verbs.ahead import Compiler

THEIRS = ("batched_mm", "grouped_mm")
"""transformers' own backends."""

LINEARS = ("q_proj", "k_proj", "v_proj", "o_proj", "in_proj_qkv", "in_proj_z", "out_proj")
"""Those outside the blocks that Qwen's FP8 checkpoints have quantized."""


@dataclass(frozen=True)
class Workload:
    """`shape` has the keywords of the config, whose defaults are Qwen3.5-35B-A3B's."""

    shape: dict[str, int]
    device: str = "cuda"
    prompt: int = 128
    new_tokens: int = 30
    prefill: tuple[int, int] = (4, 2048)
    compiler: str = "inductor"


@dataclass
class Contender:
    """A model on a backend of transformers, or on cumoe in some format.

    The GPU could not hold all the contenders at once. So between its turns, a model's layers share
    one set of experts. That changes no shape or stride, and so nothing that was compiled.
    """

    work: Workload
    backend: str
    format: cumoe.Format | None = None
    act_format: cumoe.Format | None = None
    quantizes_attention: bool = False

    # What the first process asks for.

    def build(self) -> dict[str, float]:
        torch.set_grad_enabled(False)
        torch.backends.cuda.enable_cudnn_sdp(False)  # which would compile a kernel for each shape
        self._give_experts(shared=True)
        start = time.perf_counter()
        if self.work.device == "cuda":
            with Compiler() as compiler:
                for module in self.model.modules():
                    if isinstance(module, Block | Linear):
                        compile_ahead(compiler, module, self.model.device, torch.bfloat16)
                list(compiler)
        seconds = time.perf_counter() - start
        self._generate(new_tokens=2)
        return {"kernels": seconds} if self.backend == "cumoe" else {}

    def decode(self) -> dict[str, Any]:
        with self._whole():
            found = {
                "outputs": self._block_outputs(),
                "memory": self._allocated() / 1e9,
                "host": self._host_microseconds(),
            }
            return found | self._decode_in_turn() if self.backend == "cumoe" else found

    def compile(self) -> dict[str, float]:
        start = time.perf_counter()
        self._generate(**self._compiled)
        return {"compiling": time.perf_counter() - start}

    def hold(self) -> dict[str, float]:
        """Give each layer experts of its own, for the two steps below, until `let_go`."""
        self._give_experts(shared=False)
        return {}

    def compiled(self) -> dict[str, float]:
        """The first after `hold` records the CUDA graph anew."""
        return {"compiled": self._generate(**self._compiled)}

    def prefill(self) -> dict[str, float]:
        tokens, start = self._tokens(*self.work.prefill), time.perf_counter()
        self.model(tokens, logits_to_keep=1).logits.cpu()
        return {"prefill": 1e3 * (time.perf_counter() - start)}

    def let_go(self) -> dict[str, float]:
        self._give_experts(shared=True)
        self._release()
        return {}

    def save(self, folder: str, layers: int) -> dict[str, float]:
        """A checkpoint of a few layers. A whole vocabulary would outweigh them."""
        shape = self.work.shape | {"num_hidden_layers": layers, "vocab_size": 1024}
        with torch.device(self.work.device):
            self._from_config(shape).save_pretrained(folder)
        self._release()
        return {}

    def load(self, folder: str) -> dict[str, float]:
        """The seconds that it takes, and how far the GPU's memory rises above where it ends."""
        load: Callable[..., Any] = AutoModelForCausalLM.from_pretrained
        formats = {}
        if self.backend == "cumoe":
            load, formats = from_pretrained, {"format": self.format, "act_format": self.act_format}
        if is_gpu := self.work.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        model = load(folder, device_map=self.work.device, **formats)
        seconds = time.perf_counter() - start
        peak = torch.cuda.max_memory_allocated() - self._allocated() if is_gpu else 0
        del model
        self._release()
        return {"loading": seconds, "peak": peak / 1e9}

    # The model.

    @cached_property
    def model(self) -> PreTrainedModel:
        """With no experts yet. Every contender draws the same weights."""
        with torch.device("meta"):
            model = self._from_config(self.work.shape)
        self._blocks = [layer.mlp for layer in model.model.layers]
        self._shapes = {name: w.shape for name, w in self._blocks[0].experts.named_parameters()}
        self._drop_their_experts()
        self._their_modules = {f"model.layers.{i}.mlp": b for i, b in enumerate(self._blocks)}
        torch.manual_seed(0)
        model.to_empty(device=self.work.device).init_weights()
        for path, module in list(model.named_modules()):
            if self.quantizes_attention and path.endswith(LINEARS):
                weight = cumoe.Projection(self._stored(module.weight), act_format=self.act_format)
                model.set_submodule(path, Linear(weight, torch.bfloat16))
                self._their_modules[path] = module.cpu()
        # Some releases decode with batched_mm when they are asked for grouped_mm.
        model._optimize_model_for_decode = nullcontext
        return model.eval()

    def _from_config(self, shape: dict[str, int]) -> PreTrainedModel:
        return AutoModelForCausalLM.from_config(
            Qwen3_5MoeTextConfig(**shape),
            dtype=torch.bfloat16,
            experts_implementation=self.backend,
        )

    def _give_experts(self, *, shared: bool) -> None:
        for index, layer in enumerate(self.model.model.layers):
            block = self._blocks[index]
            if index == 0 or not shared:
                weights = self._weights(index)
                if self.backend == "cumoe":
                    routed = self._experts(
                        *weights["gate_up_proj"].chunk(2, 1), weights["down_proj"]
                    )
            if self.backend == "cumoe":
                layer.mlp = Block(self._layer(block, routed), block, index)
            else:
                _assign(block.experts, weights)

    def _drop_their_experts(self) -> None:
        for block in self._blocks:
            _assign(block.experts, {name: torch.empty(0) for name in self._shapes})

    def _weights(self, layer: int) -> dict[str, Tensor]:
        torch.manual_seed(layer)
        return {name: self._random(shape) for name, shape in self._shapes.items()}

    def _layer(self, block: Module, routed: cumoe.Experts) -> cumoe.MoE:
        """What `from_pretrained` would read. Its tensors are views, which no other layer has."""
        mlp = block.shared_expert
        shared = (linear.weight[None] for linear in (mlp.gate_proj, mlp.up_proj, mlp.down_proj))
        return cumoe.MoE(
            cumoe.Router(block.gate.weight, block.gate.top_k),
            routed,
            shared=self._experts(*shared),
            shared_gate=block.shared_expert_gate.weight,
        )

    def _experts(self, *weights: Tensor) -> cumoe.Experts:
        return cumoe.Experts(*map(self._stored, weights), act_format=self.act_format)

    def _stored(self, weight: Tensor) -> Any:
        weight = weight.detach()
        return weight if self.format is None else cumoe.quantize(weight, self.format).packed()

    def _random(self, shape: torch.Size) -> Tensor:
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self.work.device)
        return weight.normal_(0, self.model.config.initializer_range)

    @contextmanager
    def _whole(self) -> Iterator[None]:
        """Within it, each layer has experts of its own."""
        try:
            self.hold()
            yield
        finally:
            self.let_go()

    def _release(self) -> None:
        gc.collect()
        torch.cuda.empty_cache()

    def _allocated(self) -> int:
        return int(torch.cuda.memory_allocated())

    def _block_outputs(self) -> Any:
        """Some columns of each block's, for the same random tokens: a prompt, and one alone.

        Logits would tell nothing, since layers of random weights magnify any rounding.
        """
        torch.manual_seed(0)
        x = torch.randn(1, self.work.prompt, self.model.config.hidden_size)
        x = x.to(self.work.device, torch.bfloat16)
        outputs = [layer.mlp(rows) for layer in self.model.model.layers for rows in (x, x[:, :1])]
        return torch.cat(outputs, 1)[0, :, :256].float().cpu().numpy()

    # Clocks.

    def _tokens(self, *shape: int) -> Tensor:
        torch.manual_seed(0)
        return torch.randint(self.model.config.vocab_size, shape).to(self.work.device)

    @cached_property
    def _compiled(self) -> dict[str, Any]:
        """With a static cache, `generate` compiles its decode step."""
        mode = "reduce-overhead" if self.work.compiler == "inductor" else None
        config = CompileConfig(backend=self.work.compiler, mode=mode)
        config._compile_all_devices = True
        return {"cache_implementation": "static", "compile_config": config}

    def _decode_in_turn(self) -> dict[str, float]:
        """Milliseconds a token on cumoe, and on transformers' faster backend; and their ratio.

        Plain decoding is bound by the host, whose speed can drift by a third within seconds. So the
        three take one token each in turn, within one `generate`.
        """
        ours = {path: self.model.get_submodule(path) for path in self._their_modules}
        for index, block in enumerate(self._blocks):
            _assign(block.experts, self._weights(index))
        for module in self._their_modules.values():
            module.to(self.work.device)

        def use(backend: str) -> None:
            self.model.config._experts_implementation = backend
            for path, module in (ours if backend == "cumoe" else self._their_modules).items():
                self.model.set_submodule(path, module)

        turns = cycle(("cumoe", *THEIRS))
        times = self._token_times(3 * self.work.new_tokens + 1, lambda: use(next(turns)))
        use("cumoe")
        self._drop_their_experts()
        own, theirs = times[::3], min(times[1::3], times[2::3], key=statistics.median)
        return {
            "plain": statistics.median(own),
            "theirs": statistics.median(theirs),
            "ratio": statistics.median(map(truediv, theirs, own)),
        }

    def _generate(self, new_tokens: int | None = None, **options: Any) -> float:
        """The median milliseconds a token."""
        return statistics.median(self._token_times(new_tokens or self.work.new_tokens, **options))

    def _token_times(
        self, new_tokens: int, between: Callable[[], None] = lambda: None, **options: Any
    ) -> list[float]:
        """The milliseconds from each token to the next, less those of what runs `between`."""
        starts: list[float] = []
        ends: list[float] = []

        def note_time(tokens: Tensor, scores: Tensor) -> Tensor:
            ends.append(time.perf_counter())
            between()
            starts.append(time.perf_counter())
            return scores

        self.model.generate(
            self._tokens(1, self.work.prompt),
            max_new_tokens=new_tokens,
            logits_processor=[note_time],
            do_sample=False,
            eos_token_id=self.model.config.vocab_size,  # never met, but looked for as usual
            pad_token_id=0,
            **options,
        )
        return [1e3 * (end - start) for start, end in zip(starts, ends[1:], strict=False)]

    def _host_microseconds(self) -> float:
        """What the host spends on one token in a block. It does not wait for the GPU."""
        x = self.model.get_input_embeddings()(self._tokens(1, 1))
        times = []
        for layer in [*self.model.model.layers] * 3:
            start = time.perf_counter()
            y = layer.mlp(x)
            times.append(time.perf_counter() - start)
            y.cpu()
        return 1e6 * statistics.median(times)


def _assign(module: Module, weights: dict[str, Tensor]) -> None:
    for name, weight in weights.items():
        setattr(module, name, Parameter(weight, requires_grad=False))
