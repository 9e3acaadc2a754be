"""A published model on cumoe, on the CPU: its greedy text, and its perplexity in each format.

python -m benchmarks.frameworks.granite
"""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

import cumoe
from cumoe.interop.transformers import quantize

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = "Why is the sky blue?"
NEW_TOKENS = 32
FORMATS = {
    "FP8_BLOCK, with FP8_GROUP activations": (cumoe.FP8_BLOCK, cumoe.FP8_GROUP),
    "INT4": (cumoe.INT4, None),
    "MXFP4": (cumoe.MXFP4, None),
    "NVFP4": (cumoe.NVFP4, None),
}


def load() -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=torch.float32, experts_implementation="cumoe"
    )


def greedy(model: PreTrainedModel, prompt: Tensor, experts: str) -> list[int]:
    model.set_experts_implementation(experts)
    tokens = model.generate(prompt, do_sample=False, max_new_tokens=NEW_TOKENS)
    return tokens[0, prompt.shape[1] :].tolist()


def predictions(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The log-probabilities of what follows each token but the last."""
    return model(tokens[None, :-1], use_cache=False).logits[0].log_softmax(-1)


def print_row(name: str, got: Tensor, exact: Tensor, tokens: Tensor) -> None:
    perplexity = torch.nn.functional.nll_loss(got, tokens[1:]).exp()
    divergence = (exact.exp() * (exact - got)).sum(-1).mean()
    same = (got.argmax(-1) == exact.argmax(-1)).float().mean()
    print(f"| {name} | {perplexity:.2f} | {divergence:.4f} | {same:.1%} |", flush=True)


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="by default, Python's `help('EXECUTION')`")
    parser.add_argument("--tokens", type=int, default=1024, help="how many of it to predict")
    options = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    text = options.text.read_text("utf-8") if options.text else topics["execmodel"]
    tokens = torch.tensor(tokenizer.encode(text)[: options.tokens + 1])
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    model = load()
    theirs, ours = (greedy(model, prompt["input_ids"], name) for name in ("eager", "cumoe"))
    print(f"eager: {tokenizer.decode(theirs)!r}\ncumoe: {tokenizer.decode(ours)!r}\n")

    print(f"| Experts | Perplexity of {len(tokens) - 1} tokens | KL divergence | Same top token |")
    print("|---|--:|--:|--:|")
    exact = predictions(model, tokens)
    print_row("Unquantized", exact, exact, tokens)
    for name, (format, act_format) in FORMATS.items():
        del model
        quantize(model := load(), format, act_format=act_format)
        print_row(name, predictions(model, tokens), exact, tokens)
    return int(ours != theirs)


if __name__ == "__main__":
    sys.exit(main())
