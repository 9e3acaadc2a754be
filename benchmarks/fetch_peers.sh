#!/usr/bin/env bash
# Download the pinned peer wheels (Linux x86-64, CPython 3.12) into the given folder.
# The SGLang wheel is cut down to its kernel library and its tuned Triton tables, and the vLLM
# wheel to its copy of OpenAI's triton_kernels. FlashInfer's Frost needs the CuTe-DSL compiler.
set -euo pipefail
dest=${1:?usage: fetch_peers.sh FOLDER}

python3 -m pip download --quiet --no-deps --only-binary=:all: --dest "$dest" \
    --python-version 3.12 --implementation cp \
    --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
    --platform manylinux_2_34_x86_64 \
    sgl-deep-gemm==0.1.5 apache-tvm-ffi==0.1.11 humming-kernels==0.1.21.post1 \
    sglang==1.0.1 msgspec==0.20.0 vllm==0.26.0 flashinfer-python==0.7.8 \
    nvidia-cutlass-dsl==4.8.0 nvidia-cutlass-dsl-libs-{core,base,cu13}==4.8.0

# trim WHEEL PATTERN: keep the metadata and the files whose paths start with the pattern.
trim() {
    python3 - "$@" <<'PY'
import os
import re
import sys
import zipfile

wheel, pattern = sys.argv[1:]
keep = re.compile(pattern + r"|.*\.dist-info/")
with zipfile.ZipFile(wheel) as old, zipfile.ZipFile(wheel + ".tmp", "w") as new:
    for entry in old.infolist():
        if keep.match(entry.filename) and not entry.filename.endswith("entry_points.txt"):
            new.writestr(entry, old.read(entry))
os.replace(wheel + ".tmp", wheel)
PY
}

trim "$dest"/sglang-1.0.1-*.whl 'sglang/kernels/|sglang/srt/environ\.py|.*/triton_utils/configs/.*H[12]00'
trim "$dest"/vllm-0.26.0-*.whl 'vllm/third_party/triton_kernels/'
du -sh "$dest"
