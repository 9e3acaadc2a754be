"""Tests in a real vLLM, on the CPU. `make vllm` installs it and runs them; `make test` does not."""

import os
import sys
from pathlib import Path

SITE = Path(__file__).parent / "site"

# Before vLLM is imported, here or in any process that a test starts.
sys.path += [str(SITE), str(SITE.parents[1] / "checkpoints")]
os.environ |= {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(SITE), os.environ.get("PYTHONPATH")])),
    "CUMOE_VLLM": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
