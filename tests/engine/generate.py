"""generate.py REQUEST ANSWER: a whole engine's greedy tokens. Both arguments are JSON files."""

import json
import sys
from pathlib import Path

if __name__ == "__main__":
    from vllm import LLM, SamplingParams

    request, answer = map(Path, sys.argv[1:])
    options, prompts, count = json.loads(request.read_text())
    outputs = LLM(**options).generate(prompts, SamplingParams(temperature=0, max_tokens=count))
    answer.write_text(json.dumps([output.outputs[0].token_ids for output in outputs]))
