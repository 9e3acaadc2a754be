"""Absurd files get a short answer, soon."""

import json
import os
import time

import pytest
import writers as w
from refusals import assert_refused
from synthetic import Model
from test_load_folders import INDEX, SHARD, WEIGHT, assert_same, edit_index, join_file, split_file
from test_load_schemes import with_group

from cumoe.checkpoints import moe_layers
from cumoe.checkpoints.schemes import patterns
from cumoe.checkpoints.storage import safetensors

HUGE = "x" * 10**6
SLOW = r"(.|..|...)*(.|.)*\d{5}"


@pytest.fixture(autouse=True)
def within_seconds():
    start = time.thread_time()
    yield
    assert time.thread_time() - start < 3


@pytest.fixture
def model():
    return Model("qwen3_moe", hidden=32, width=32)


@pytest.fixture
def folder(model, tmp_path):
    return model.save(tmp_path, shards=2)


@pytest.mark.parametrize("file", ["config.json", INDEX])
def test_a_huge_json_file(folder, file):
    os.truncate(folder / file, 4 << 30)
    assert_refused(folder, ValueError, file, "over the limit of 256 MiB")


@pytest.mark.parametrize("file", ["config.json", INDEX])
def test_json_of_very_many_values(folder, file):
    (folder / file).write_text('{"a": [' + "[]," * 10**6 + "0]}")
    assert_refused(folder, ValueError, file, "over 2,000,000 values")


def test_a_huge_header(folder):
    (folder / SHARD).write_bytes((95 * 10**6).to_bytes(8, "little"))
    os.truncate(folder / SHARD, 10**8)
    assert_refused(folder, ValueError, SHARD, "header of 95000000 bytes", "64 MiB")


@pytest.mark.parametrize("limit", ["MAX_HEADER_BYTES", "MAX_TENSORS"])
def test_the_headers_of_all_shards_share_one_limit(folder, limit, monkeypatch):
    longest = max(int.from_bytes(f.read_bytes()[:8], "little") for f in folder.glob("model-*"))
    monkeypatch.setattr(safetensors, limit, longest if "BYTES" in limit else 5)
    assert_refused(folder, ValueError, SHARD, "all the headers")


def test_a_huge_name_of_a_snapshot(tmp_path):
    for part in ("refs", "snapshots/0a"):
        (tmp_path / part).mkdir(parents=True)
    (tmp_path / "refs/main").touch()
    os.truncate(tmp_path / "refs/main", 4 << 30)
    assert_refused(tmp_path, ValueError, "refs/main names none of 0a")


@pytest.mark.parametrize(
    "value",
    [HUGE, [0] * 10**6, {HUGE: 0}, 10**4000, json.loads(600 * "[" + 600 * "]")],
    ids=["string", "list", "object", "number", "nest"],
)
@pytest.mark.parametrize("key", ["hidden_size", "model_type"])
def test_a_huge_value(model, key, value, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(model.config | {key: value}))
    assert_refused(tmp_path, ValueError, f"config.json: {key} is", "but must be")
    with pytest.raises(ValueError, match=r"^.{,1000}$"):
        moe_layers(tmp_path)


def test_long_lists_of_layers(model, tmp_path):
    model.config |= {"num_hidden_layers": 4096, "mlp_only_layers": list(range(1, 10**6, 2))}
    assert_refused(model.save(tmp_path), ValueError, "layer 1 is dense", "are 0, 2, 4", "4094")


@pytest.mark.parametrize(
    ("shards", "kind"), [({WEIGHT: HUGE}, OSError), ({WEIGHT + HUGE: SHARD}, ValueError)]
)
def test_a_huge_name_in_the_index(folder, shards, kind):
    edit_index(folder, **shards)
    assert_refused(folder, kind, str(folder))


@pytest.mark.parametrize(
    "fields",
    [{"dtype": HUGE}, {"shape": [1] * 10**6}, {"shape": [10**4000] * 64}],
    ids=["type", "axes", "sides"],
)
def test_a_huge_entry_in_a_header(model, fields, tmp_path):
    path = model.save(tmp_path) / "model.safetensors"
    header, data = split_file(path)
    header[WEIGHT] |= fields
    join_file(path, header, data)
    assert_refused(tmp_path, ValueError, WEIGHT)


def with_patterns(method, texts):
    if method == "gptq":
        return w.GPTQ.but(dynamic={f"+:{text}": {} for text in texts})
    return with_group(w.packed_writer(), targets=[f"re:{text}" for text in texts])


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ([SLOW], "matching takes over"),
        ([f"a{n}" for n in range(10**4)], "matching takes over"),
        (["((a{999}){999}){999}"], "expands to over 65536"),
        (["(" * 16 + "a" + ")+" * 16], "expands to over 65536"),
        (["(" * 16 + "a" + "){1,}" * 16], "expands to over 65536"),
        (["(a{0000000000999}){0000000000999}"], "expands to over 65536"),
        (["(?x)a{9 9 9 9 9 9}"], "is verbose"),
        ([HUGE], "expands to over 65536"),
        (["(" * 10**4], "not a regular expression"),
    ],
    ids=["slow", "many", "repeats", "plus", "at least", "zeros", "verbose", "long", "deep"],
)
def test_an_absurd_pattern(method, texts, cause, monkeypatch, tmp_path):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    model = Model("qwen3_moe", quantization=with_patterns(method, texts))
    assert_refused(model.save(tmp_path), ValueError, "config.json", cause)


def test_patterns_share_a_limit_on_their_size(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_TOTAL", 10**4)
    with pytest.raises(ValueError, match="config: its patterns expand to over 10000"):
        patterns.Patterns({f"{n}{{999}}": "name" for n in range(9)}, "config").first("module")


@pytest.mark.parametrize("method", ["gptq", "compressed-tensors"])
def test_patterns_that_people_write(method, tmp_path):
    texts = [r"(.*)*\.lm_head$", r"^(?!.*gate$).*layers\.\d{1,3}\."]
    model = Model("qwen3_moe", quantization=with_patterns(method, texts))
    assert_same(model, model.save(tmp_path))
