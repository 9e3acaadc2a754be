"""Loading by name, through the real client, from a Hub that lives in the test."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub as hf
import numpy as np
import pytest
from huggingface_hub.utils import httpx
from huggingface_hub.utils._http import default_client_factory, hf_request_event_hook
from support import assert_same_bits, relative_error
from synthetic import LAYER, Model
from writers import COMPRESSED_FP8, FP8, MODELOPT_NVFP4

import cumoe
from cumoe.base.values import arrays
from cumoe.checkpoints import hub as hub_module
from cumoe.checkpoints import moe_layers

NAME = "acme/tiny-moe"
PIECE_BYTES = 50_000  # So that pieces end inside tensors.


class FakeHub:
    """Serves each of `folders` as a branch of the model `NAME`."""

    def __init__(self):
        self.folders = {}
        self.ranges = []  # The length of each range of a safetensors file that was asked for.
        self.requests = 0
        self.alter = lambda request, response: response

    def __call__(self, request):
        self.requests += 1
        return self.alter(request, self.respond(request))

    def respond(self, request):
        path = request.url.path.removeprefix("/api/models")
        if not path.startswith(f"/{NAME}/"):
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        verb, revision, *name = path.removeprefix(f"/{NAME}/").split("/")
        commits = {sha1(bytes(folder)): folder for folder in self.folders.values()}
        folder = (self.folders | commits).get(revision)
        if folder is None:
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "tree":
            files = [{"path": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
            return httpx.Response(200, json=[f | {"type": "file", "oid": "0"} for f in files])

        content = folder.joinpath(*name).read_bytes()
        headers = {"X-Repo-Commit": sha1(bytes(folder)), "ETag": sha1(content)}
        if "Range" not in request.headers:
            return httpx.Response(200, headers=headers, content=content)
        first, last = map(int, request.headers["Range"].removeprefix("bytes=").split("-"))
        self.ranges.append(last + 1 - first)
        return httpx.Response(206, headers=headers, content=content[first : last + 1])


def sha1(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def model():
    return Model("deepseek_v3", quantization=FP8)


@pytest.fixture(params=[1, 3], ids=["one file", "sharded"])
def hub(request, model, tmp_path, monkeypatch):
    for layer in (0, 2, 10):
        model.tensors[f"model.layers.{layer}.mlp.gate.weight"] = np.zeros(10**6, np.uint8)
    server = FakeHub()
    server.folders["main"] = model.save(tmp_path / "main", shards=request.param)

    monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets")
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda seconds: None)
    monkeypatch.setattr(hub_module, "PIECE_BYTES", PIECE_BYTES)
    hooks = {"request": [hf_request_event_hook]}
    hf.set_client_factory(
        lambda: httpx.Client(transport=httpx.MockTransport(server), event_hooks=hooks)
    )
    yield server
    hf.set_client_factory(default_client_factory)


@pytest.fixture(params=["no network", "offline mode"])
def disconnect(request, hub, monkeypatch):
    def refuse(request, response):
        raise httpx.ConnectError("Connection refused")

    if request.param == "no network":
        return lambda: monkeypatch.setattr(hub, "alter", refuse)
    return lambda: monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", True)


def assert_loads(model, **keywords):
    y = cumoe.load(NAME, LAYER, act_format=None, **keywords)(model.x)
    assert relative_error(y, model.output()) < 1e-5


def assert_refused(kind, match, name=NAME, **keywords):
    with pytest.raises(kind, match=match) as caught:
        cumoe.load(name, LAYER, **keywords)
    assert "\n" not in str(caught.value)


def is_weights(request):
    """Whether this asks for a whole piece, which no header is as long as."""
    first, _, last = request.headers.get("Range", "0-0").removeprefix("bytes=").partition("-")
    return int(last) + 1 - int(first) == PIECE_BYTES


def test_only_a_share_is_downloaded(hub, model):
    """This one has 2 of 8 experts, and all ranks have the two shared ones."""
    share = cumoe.parallel.Share(1, 4)
    local = cumoe.load(NAME, LAYER, share=share)
    downloaded = sum(hub.ranges)
    whole = cumoe.load(NAME, LAYER)
    assert downloaded < 0.5 * (sum(hub.ranges) - downloaded)
    np.testing.assert_array_equal(local(model.x), cumoe.parallel.cut(whole, share)(model.x))


def test_a_slice_is_read_across_pieces(hub):
    share = cumoe.parallel.Share(2, 4, tensor_parallel=4)
    got, want = (cumoe.load(source, LAYER, share=share) for source in (NAME, hub.folders["main"]))
    for own, other in zip(arrays(got), arrays(want), strict=True):
        assert_same_bits(own, other)


def test_ranks_that_share_a_cache_download_each_piece_once(hub, tmp_path):
    def slowly(request, response):
        threading.Event().wait(0.02)  # So that the others ask for a piece before it is there.
        return response

    cumoe.load(NAME, LAYER)
    alone, hub.ranges, hub.alter = hub.ranges, [], slowly
    shutil.rmtree(tmp_path / "assets")
    shares = [cumoe.parallel.Share(rank, 4, tensor_parallel=4) for rank in range(4)]
    with ThreadPoolExecutor(len(shares)) as ranks:
        layers = list(ranks.map(lambda share: cumoe.load(NAME, LAYER, share=share), shares))
    assert sorted(hub.ranges) == sorted(alone)
    for share, got in zip(shares, layers, strict=True):
        want = cumoe.load(hub.folders["main"], LAYER, share=share)
        for own, other in zip(arrays(got), arrays(want), strict=True):
            assert_same_bits(own, other)


def test_only_the_layer_is_downloaded(hub, model, capsys):
    assert_loads(model)
    size = sum(t.nbytes for name, t in model.tensors.items() if name.startswith(model.prefix))
    assert size < sum(hub.ranges) < 1.02 * size
    assert len(hub.ranges) < len(model.tensors) / 2
    printed = capsys.readouterr()
    assert "Downloading: 100%" in printed.err
    assert printed.out == ""


def test_second_load_downloads_nothing(hub, model, capsys):
    assert_loads(model)
    hub.ranges, hub.requests, _ = [], 0, capsys.readouterr()
    assert_loads(model)
    assert (hub.ranges, hub.requests) == ([], 1)  # It asks which commit the branch is at.
    assert "Downloading" not in capsys.readouterr().err


def test_second_load_works_offline(hub, model, disconnect):
    assert_loads(model)
    disconnect()
    assert_loads(model)


def test_whole_files_in_the_hub_cache_are_used(hub, model, disconnect):
    for file in hub.folders["main"].iterdir():
        hf.hf_hub_download(NAME, file.name)
    disconnect()
    assert_loads(model)
    assert hub.ranges == []


def test_whole_files_and_ranges_mix(hub, model):
    hf.hf_hub_download(NAME, min(hub.folders["main"].glob("*.safetensors")).name)
    assert_loads(model)


def test_moe_layers_needs_only_the_config(hub):
    assert moe_layers(NAME) == [1, 2, 3]
    assert hub.ranges == []


def test_revisions_do_not_mix(hub, model, tmp_path):
    other = Model("mixtral")
    hub.folders["v2"] = other.save(tmp_path / "v2")
    assert_loads(model)
    assert_loads(other, revision="v2")
    hub.folders["main"] = hub.folders["v2"]
    assert_loads(other)


def test_the_cache_is_disposable(hub, model, tmp_path):
    assert_loads(model)
    for piece in (tmp_path / "assets").rglob("*.safetensors.*"):
        piece.write_bytes(piece.read_bytes()[:-1])
    assert_loads(model)
    shutil.rmtree(tmp_path / "assets")
    assert_loads(model)


def test_an_interrupted_download_keeps_only_whole_pieces(hub, model, tmp_path, monkeypatch):
    def cut_off(request, response):
        def body():
            yield response.content[:100]
            raise httpx.ReadError("Connection reset")

        return httpx.Response(206, content=body()) if is_weights(request) else response

    with monkeypatch.context() as patch:
        patch.setattr(hub, "alter", cut_off)
        assert_refused(ConnectionError, r"safetensors is not cached.*Connection reset")
    assert [f for f in (tmp_path / "assets").rglob("*") if f.stat().st_size == 100] == []
    assert_loads(model)


@pytest.mark.parametrize(
    ("status", "cause"),
    [(200, "does not send byte ranges"), (206, "got 5"), (503, "503 Service Unavailable")],
)
def test_a_wrong_answer_is_refused(hub, status, cause):
    wrong = httpx.Response(status, content=b"wrong")
    hub.alter = lambda request, response: wrong if is_weights(request) else response
    assert_refused(OSError, cause)


def test_first_load_offline(hub, disconnect):
    disconnect()
    assert_refused(ConnectionError, "config.json is not cached, and Hugging Face cannot be reached")


def test_unknown_name_or_revision(hub):
    assert_refused(FileNotFoundError, "neither a folder nor a model", name="acme/typo")
    assert_refused(FileNotFoundError, "no such revision", revision="v9")


def test_gated_model(hub):
    hub.alter = lambda *_: httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
    assert_refused(PermissionError, "is gated")


def test_only_pickles(hub):
    for file in list(hub.folders["main"].glob("model*")):
        file.unlink()
    (hub.folders["main"] / "pytorch_model.bin").write_text("never read")
    assert_refused(ValueError, "only pickled weights")


def test_an_unknown_scheme_is_refused_before_a_weight_is_downloaded(hub, model):
    model.config["quantization_config"] = COMPRESSED_FP8.but(format="marlin-24").config
    (hub.folders["main"] / "config.json").write_text(json.dumps(model.config))
    assert_refused(ValueError, "marlin-24")
    assert PIECE_BYTES not in hub.ranges


def test_bad_groups_are_refused_before_a_weight_is_downloaded(hub, tmp_path):
    model = Model("deepseek_v3")
    model.config["n_group"] = 3
    hub.folders["main"] = model.save(tmp_path / "groups")
    assert_refused(ValueError, "n_group and topk_group make no router")
    assert not hub.ranges


def test_modelopt_config_in_its_own_file(hub, disconnect, tmp_path):
    model = Model("qwen3_moe", quantization=MODELOPT_NVFP4)
    own = {"quantization": model.config.pop("quantization_config")}
    hub.folders["main"] = model.save(tmp_path / "nvfp4")
    (tmp_path / "nvfp4/hf_quant_config.json").write_text(json.dumps(own))
    assert_loads(model)
    disconnect()
    assert_loads(model)
