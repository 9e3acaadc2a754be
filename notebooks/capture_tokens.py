"""Saves what a Granite MoE block takes in for a text: `python capture_tokens.py TEXT OUT.npy`.

granite_tokens.npy is this for the GNU General Public License, version 3. It needs transformers.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

NAME, LAYER, TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, 256

text, out = map(Path, sys.argv[1:])
ids = AutoTokenizer.from_pretrained(NAME)(text.read_text("utf-8"), return_tensors="pt").input_ids
model = AutoModel.from_pretrained(
    NAME, dtype=torch.bfloat16, num_hidden_layers=LAYER + 1, use_kernels=False
)
model.layers[LAYER].block_sparse_moe.register_forward_pre_hook(
    lambda _, inputs: np.save(out, inputs[0][0].to(torch.float16).numpy())
)
with torch.inference_mode():
    model(ids[:, :TOKENS])
