"""A vLLM platform for tests: its CPU engine, with torch in place of its compiled operators.

The wheel on PyPI has those only for CUDA. This is eager and greedy, and its attention is plain and
causal. vLLM finds it by the `dist-info` folder beside this file.
"""

import os
from functools import cache

import torch


def select():
    return "torch_cpu.TorchCpu"


def spans(requests, starts):
    """Each request's place in the batch, its row in the engine's tables, and its tokens' range."""
    starts = starts.tolist()
    return [(b, r, starts[b], starts[b + 1]) for b, r in enumerate(requests.tolist())]


class Operators:
    """The bookkeeping of the model runner, by its names in `torch.ops._C`."""

    def init_cpu_memory_env(self, nodes):
        pass

    def gather_block_table_cpu(self, table, out, requests, counts, rows):
        out[: len(requests)] = table[requests.long()]

    def compute_slot_mapping_cpu(self, table, slots, requests, starts, positions, size, _, pad):
        slots.fill_(pad)
        for _, r, i, j in spans(requests, starts):
            slots[i:j] = table[r, positions[i:j] // size] * size + positions[i:j] % size

    def prepare_prefill_inputs_cpu(self, ids, following, requests, starts, tokens, prompt, done):
        for _, r, i, j in spans(requests, starts):
            if done[r] < prompt[r]:
                ids[i:j] = tokens[r, done[r] : done[r] + j - i]

    def prepare_pos_seq_lens_cpu(self, requests, starts, done, positions, lengths):
        lengths.zero_()
        for b, r, i, j in spans(requests, starts):
            positions[i:j] = done[r] + torch.arange(j - i)
            lengths[b] = done[r] + j - i

    def combine_sampled_and_draft_tokens_cpu(self, ids, requests, last, starts, ends, prompt, *_):
        for b, r, _, j in spans(requests, starts):
            if ends[b] > prompt[r]:
                ids[j - 1] = last[r].item()
        return starts[1 : len(requests) + 1].long() - 1

    def post_update_cpu(self, requests, done, last, _, new, count, __, starts, tokens, total):
        for b, r, i, j in spans(requests, starts):
            if count[b]:
                last[r] = tokens[r, total[r]] = new[b, 0].item()
                total[r] += 1
            done[r] += j - i

    def gumbel_sample_cpu(self, logits, *_):
        return logits.argmax(-1)


class Attention:
    """The operators of the CPU's attention backend. Caches are `[blocks, heads, slots, width]`."""

    def cpu_attn_get_scheduler_metadata(self, **_):
        return None

    def cpu_attn_reshape_and_cache(self, key, value, keys, values, slots, *_, **__):
        live, size = (slots >= 0).nonzero()[:, 0], keys.shape[2]
        keys[slots[live] // size, :, slots[live] % size] = key[live]
        values[slots[live] // size, :, slots[live] % size] = value[live]

    def cpu_attention_with_kv_cache(self, query, output, block_table, seq_lens, scale, **more):
        caches = more["key_cache"], more["value_cache"]
        for b, length, i, j in spans(seq_lens, more["query_start_loc"]):
            blocks = block_table[b, : -(-length // caches[0].shape[2])].long()
            k, v = (cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for cache in caches)
            mask = torch.ones(j - i, length, dtype=torch.bool).tril(length - (j - i))
            output[i:j] = torch.nn.functional.scaled_dot_product_attention(
                query[i:j].transpose(0, 1), k, v, mask, scale=scale, enable_gqa=True
            ).transpose(0, 1)


@cache
def __getattr__(name):
    """The class is made late, since `vllm.platforms` is half imported while it calls `select`."""
    if name != "TorchCpu":
        raise AttributeError(name)
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import CpuArchEnum

    class TorchCpu(CpuPlatform):
        @classmethod
        def get_cpu_architecture(cls):
            return CpuArchEnum.OTHER  # only CPUs other than x86 may do without Triton

        @classmethod
        def import_kernels(cls):
            for operator in vars(Operators):
                if not operator.startswith("_"):
                    setattr(torch.ops._C, operator, getattr(Operators(), operator))

        @classmethod
        def get_attn_backend_cls(cls, *arguments, **keywords):
            from vllm.v1.attention.backends import cpu_attn

            cpu_attn.ops = Attention()
            return super().get_attn_backend_cls(*arguments, **keywords)

    return TorchCpu
