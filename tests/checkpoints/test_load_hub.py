"""Loading by name, through the real client, from a Hub that the test serves on loopback."""

import hashlib
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import huggingface_hub as hf
import numpy as np
import pytest
from support import assert_same_bits, relative_error
from synthetic import LAYER, Model
from test_load_formulas import write
from writers import COMPRESSED_FP8, FP8, MODELOPT_NVFP4

import cumoe
from cumoe.base.values import arrays
from cumoe.checkpoints import moe_layers
from cumoe.checkpoints.storage import hub as hub_module
from cumoe.cli import main

NAME = "acme/tiny-moe"
PIECE_BYTES = 50_000  # So that pieces end inside tensors.


class Request(NamedTuple):
    method: str
    path: str
    range: range | None


@dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict = field(default_factory=dict)
    cut_at: int | None = None  # The connection drops after so many bytes of the body.


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        asked = self.headers["Range"] and list(map(int, self.headers["Range"][6:].split("-")))
        path = self.path.partition("?")[0]
        reply = self.server(Request(self.command, path, asked and range(asked[0], asked[1] + 1)))
        if reply is not None:
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(reply.body)} | reply.headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body[: 0 if self.command == "HEAD" else reply.cut_at])

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class FakeHub(ThreadingHTTPServer):
    """Serves each of `folders` as a branch of the model `NAME`.

    `alter` may change a reply, or give None to drop the connection without one.
    """

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folders = {}
        self.ranges = []  # The length of each range of a safetensors file that was asked for.
        self.requests = []
        self.alter = lambda request, reply: reply

    def __call__(self, request):
        self.requests.append(request)
        return self.alter(request, self.respond(request))

    def respond(self, request):
        path = request.path.removeprefix("/api/models")
        if not path.startswith(f"/{NAME}/"):
            return Reply(404, headers={"X-Error-Code": "RepoNotFound"})
        verb, revision, *name = path.removeprefix(f"/{NAME}/").split("/")
        commits = {sha1(bytes(folder)): folder for folder in self.folders.values()}
        folder = (self.folders | commits).get(revision)
        if folder is None:
            return Reply(404, headers={"X-Error-Code": "RevisionNotFound"})
        if verb == "revision":
            files = [{"rfilename": file.name} for file in folder.iterdir()]
            about = {"id": NAME, "sha": sha1(bytes(folder)), "siblings": files}
            return Reply(200, json.dumps(about).encode())
        if verb == "tree":
            files = [{"path": f.name, "size": f.stat().st_size} for f in folder.iterdir()]
            return Reply(
                200, json.dumps([f | {"type": "file", "oid": "0"} for f in files]).encode()
            )

        if not folder.joinpath(*name).exists():
            headers = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": sha1(bytes(folder))}
            return Reply(404, headers=headers)
        content = folder.joinpath(*name).read_bytes()
        if request.range is None:
            return Reply(
                200, content, {"X-Repo-Commit": sha1(bytes(folder)), "ETag": sha1(content)}
            )
        start, stop = request.range.start, request.range.stop
        if path.endswith(".safetensors"):
            self.ranges.append(stop - start)
        sent = {"Content-Range": f"bytes {start}-{stop - 1}/{len(content)}"}
        return Reply(206, content[start:stop], sent)

    def spoil(self, is_target, change, times):
        """Changes so many of the replies to the requests that `is_target` picks."""
        left = iter(range(times))
        self.alter = lambda request, reply: (
            change(reply) if is_target(request) and next(left, None) is not None else reply
        )


def sha1(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module", autouse=True)
def no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        hf.close_session()  # A new one reads the environment.
        yield
    hf.close_session()


@pytest.fixture
def model():
    return Model("deepseek_v3", quantization=FP8)


@pytest.fixture
def hub(request, model, tmp_path, monkeypatch):
    for layer in (0, 2, 10):
        model.tensors[f"model.layers.{layer}.mlp.gate.weight"] = np.zeros(10**5, np.uint8)
    with FakeHub() as server:
        server.folders["main"] = model.save(tmp_path / "main", getattr(request, "param", 3))
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = hf.constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(hf.constants.ENDPOINT, endpoint)
        monkeypatch.setattr(hf.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", endpoint)
        monkeypatch.setattr(hf.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hf.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf.constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(
            "huggingface_hub.utils._cache_assets.HF_ASSETS_CACHE", tmp_path / "assets"
        )
        monkeypatch.setattr("time.sleep", lambda seconds: threading.Event().wait(0.001))
        monkeypatch.setattr(hub_module, "PIECE_BYTES", PIECE_BYTES)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


sharded_or_not = pytest.mark.parametrize("hub", [1, 3], ids=["one file", "sharded"], indirect=True)


@pytest.fixture(params=["no network", "offline mode"])
def disconnect(request, hub, monkeypatch):
    if request.param == "no network":
        return lambda: (hub.shutdown(), hub.server_close())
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
    return len(request.range or ()) == PIECE_BYTES


TARGETS = {
    "config": lambda request: request.method == "GET" and request.path.endswith("/config.json"),
    "listing": lambda request: "/tree/" in request.path,
    "index": lambda request: request.path.endswith(".index.json"),
    "header": lambda request: request.range is not None and request.range.start == 8,
    "weights": is_weights,
}


@sharded_or_not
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


@sharded_or_not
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
    hub.ranges, hub.requests, _ = [], [], capsys.readouterr()
    assert_loads(model)
    assert (hub.ranges, len(hub.requests)) == ([], 1)  # It asks which commit the branch is at.
    assert "Downloading" not in capsys.readouterr().err


@sharded_or_not
def test_second_load_works_offline(hub, model, disconnect):
    assert_loads(model)
    disconnect()
    assert_loads(model)


@sharded_or_not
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
    shutil.rmtree(tmp_path / "assets")
    assert_loads(model)


@pytest.mark.parametrize(
    "damage",
    [lambda old: old[:-1], lambda old: old[:-1] + bytes([old[-1] ^ 1]), lambda old: b"{}"],
    ids=["shorter", "one bit", "no entries"],
)
def test_all_that_is_damaged_in_the_cache_is_fetched_again(hub, model, damage, tmp_path):
    assert_loads(model)
    whole, hub.ranges = hub.ranges, []
    for checksum in (tmp_path / "assets").rglob("*.sha256"):
        path = checksum.with_suffix("")
        path.write_bytes(damage(path.read_bytes()))
    assert_loads(model)
    assert sorted(hub.ranges) == sorted(whole)


def test_only_a_piece_without_its_checksum_is_fetched_again(hub, model, tmp_path):
    assert_loads(model)
    hub.ranges = []
    piece = next(f for f in (tmp_path / "assets").rglob("*") if f.stat().st_size == PIECE_BYTES)
    piece.with_name(f"{piece.name}.sha256").unlink()
    assert_loads(model)
    assert hub.ranges == [PIECE_BYTES]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "drop", [lambda reply: None, lambda reply: replace(reply, cut_at=20)], ids=["at once", "midway"]
)
def test_a_connection_that_drops_is_made_again(hub, model, target, drop):
    hub.spoil(TARGETS[target], drop, 2)
    assert_loads(model)


def test_a_download_resumes_for_as_long_as_it_advances(hub, model):
    """Each whole piece takes ten connections, which is more than the retries."""
    hub.alter = lambda request, reply: replace(reply, cut_at=PIECE_BYTES // 10)
    assert_loads(model)
    assert PIECE_BYTES // 10 in hub.ranges


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_busy_server_is_asked_again(hub, model, status):
    hub.spoil(is_weights, lambda reply: Reply(status), 2)
    assert_loads(model)


def test_a_load_that_failed_leaves_only_whole_pieces(hub, model, tmp_path):
    hub.spoil(is_weights, lambda reply: replace(reply, cut_at=0), 1000)
    assert_refused(ConnectionError, "safetensors is not cached, and Hugging Face cannot be reached")
    assert list((tmp_path / "assets").rglob("*.incomplete")) == []
    hub.alter, hub.requests = lambda request, reply: reply, []
    assert_loads(model)
    assert not any(map(TARGETS["header"], hub.requests))


def with_range(text):
    return lambda reply: Reply(206, bytes(len(reply.body)), {"Content-Range": text} if text else {})


def of_another_file(reply):
    return with_range(reply.headers["Content-Range"] + "0")(reply)


@pytest.mark.parametrize(
    ("target", "change", "cause"),
    [
        ("weights", with_range(f"bytes 1-{PIECE_BYTES}/*"), "and got bytes 1-50000"),
        ("weights", with_range(None), "and got no range"),
        ("weights", of_another_file, "and got bytes"),
        ("weights", lambda reply: replace(reply, status=200), "does not send byte ranges"),
        ("weights", lambda reply: replace(reply, body=b"wrong"), "got 5"),
        ("weights", lambda reply: replace(reply, body=2 * reply.body), "asked for 50000 bytes"),
        ("weights", lambda reply: Reply(503), "503 Service Unavailable"),
        ("header", with_range("bytes 0-99/100"), "and got bytes 0-99"),
        ("index", lambda reply: Reply(200, b"<title>Sign in</title>"), "got 22"),
        ("listing", lambda reply: Reply(200, b"[]"), "list of files lacks"),
        ("listing", lambda reply: Reply(200, b"<title>Sign in</title>"), "list of files lacks"),
    ],
)
def test_a_wrong_reply_is_refused_and_not_kept(hub, model, target, change, cause):
    hub.spoil(TARGETS[target], change, 1000)
    assert_refused(OSError, cause)
    hub.alter = lambda request, reply: reply
    assert_loads(model)


def test_a_small_file_may_come_whole(hub, model):
    hub.spoil(TARGETS["index"], lambda reply: Reply(200, reply.body), 1)
    assert_loads(model)


@pytest.mark.parametrize("target", ["config", "index"])
def test_a_huge_json_file_is_not_downloaded(hub, target, monkeypatch):
    size = (hub.folders["main"] / "config.json").stat().st_size
    limit = size - 1 if target == "config" else size
    monkeypatch.setattr("cumoe.checkpoints.storage.documents.MAX_BYTES", limit)
    assert_refused(ValueError, "over the limit")
    assert not any(map(TARGETS[target], hub.requests))


def test_first_load_offline(hub, disconnect):
    disconnect()
    assert_refused(ConnectionError, "config.json is not cached, and Hugging Face cannot be reached")


def test_unknown_name_or_revision(hub):
    assert_refused(FileNotFoundError, "neither a folder nor a model", name="acme/typo")
    assert_refused(FileNotFoundError, "no such revision", revision="v9")


def test_gated_model(hub):
    hub.alter = lambda *_: Reply(403, headers={"X-Error-Code": "GatedRepo"})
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


def fetched(hub):
    """The names of the files of which any part was downloaded."""
    gets = (request.path for request in hub.requests if request.method == "GET")
    return {path.rpartition("/")[2] for path in gets if "/resolve/" in path}


@sharded_or_not
def test_a_whole_model_goes_to_the_hubs_own_cache(hub, model, disconnect):
    wanted = {file.name for file in hub.folders["main"].iterdir()} | {"tokenizer.json"}
    for name in ("tokenizer.json", "pytorch_model.bin", "consolidated.safetensors"):
        (hub.folders["main"] / name).write_text(name)
    folder = cumoe.Checkpoint(NAME).download()
    assert fetched(hub) == wanted == {file.name for file in folder.iterdir()}
    assert hf.try_to_load_from_cache(NAME, "tokenizer.json") == str(folder / "tokenizer.json")
    disconnect()
    assert cumoe.Checkpoint(NAME).download() == folder
    assert_loads(model)
    assert hub.ranges == []


@pytest.mark.parametrize("hub", [1], indirect=True)
@pytest.mark.parametrize("file", ["config.json", "hf_quant_config.json"])
def test_a_whole_model_in_an_unknown_scheme_is_not_downloaded(hub, model, file):
    unknown = {"quant_algo": "FP3"}
    model.config["quantization_config"] = unknown if file == "config.json" else None
    (hub.folders["main"] / "hf_quant_config.json").write_text(json.dumps({"quantization": unknown}))
    (hub.folders["main"] / "config.json").write_text(json.dumps(model.config))
    with pytest.raises(ValueError, match="FP3"):
        cumoe.Checkpoint(NAME).download()
    assert fetched(hub) == {"config.json", file}


def test_info_downloads_only_the_config(hub, capsys):
    assert main(["info", NAME]) == 0
    assert fetched(hub) == {"config.json"}
    assert "FP8_BLOCK weights, FP8_GROUP activations" in capsys.readouterr().out


def test_a_tensor_of_which_a_share_has_fetched_a_part(hub, tmp_path):
    model = Model("granitemoe")
    hub.folders["main"] = model.save(tmp_path / "stacked")
    checkpoint, name = cumoe.Checkpoint(NAME), model.prefix + "input_linear.weight"
    checkpoint.layer(LAYER, share=cumoe.parallel.Share(1, 4))
    assert_same_bits(checkpoint.read(name), model.tensors[name])


def test_mistrals_config_alone(hub, disconnect, tmp_path):
    hub.folders["main"] = tmp_path / "mistral"
    layer, x, y = write("mistral", tmp_path / "mistral")
    assert relative_error(cumoe.load(NAME, layer)(x.astype(np.float32)), y) < 1e-5
    disconnect()
    assert relative_error(cumoe.load(NAME, layer)(x.astype(np.float32)), y) < 1e-5


def test_no_config_at_all(hub):
    (hub.folders["main"] / "config.json").unlink()
    assert_refused(FileNotFoundError, "has neither config.json nor params.json")
