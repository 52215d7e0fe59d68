"""The real hub client against a stand-in for the hub, on loopback."""

import contextlib
import hashlib
import json
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from opdock import InputError
from opdock.cli import application
from opdock_llm import Drafting, Model
from opdock_llm.commands.model_flags import ModelFlags
from opdock_llm.files import locate, repository
from opdock_llm.files.adapter import open_adapter
from opdock_llm.files.gguf_choice import best_companion, best_model, models_among
from opdock_llm.files.hub import companion_of
from opdock_llm.planning.parts import open_parts

COMMIT = "c" * 40
SETTINGS = ["config.json", "generation_config.json", "tokenizer.json"]
CLUTTER = ["README.md", "onnx/model.onnx", "original/model.safetensors", "pytorch_model.bin"]
INDEX = "model.safetensors.index.json"
SHARDS = ["model-1.safetensors", "part-2.safetensors", INDEX]
SPLIT = ["big/m-00001-of-00002.gguf", "big/m-00002-of-00002.gguf"]
TYPED = ["m-BF16.gguf", "m-F16.gguf", "m-Q4_K_M.gguf", "mmproj-m-F16.gguf", "mmproj-m-Q8_0.gguf"]
TYPED += ["mtp-m-Q4_K_M.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
MODULES = ["modules.json", "sentence_bert_config.json", "1_Pooling/config.json"]
MODULES += ["2_Dense/config.json", "2_Dense/model.safetensors"]
ADAPTER = ["adapter_config.json", "adapter_model.safetensors"]
REPOSITORIES = {
    "acme/single": [*SETTINGS, *CLUTTER, "model.safetensors", "q4.gguf"],
    "acme/sharded": [*SETTINGS, *CLUTTER, *SHARDS, "model-1.fp32.safetensors"],
    "acme/one": ["config.json", "q4.gguf", "mmproj-f16.gguf", "mtp-q4.gguf", "imatrix.gguf"],
    "acme/many": ["q4.gguf", "q8.gguf", *SPLIT],
    "acme/typed": [*TYPED, "config.json", "model.safetensors"],
    "acme/pickled": [*SETTINGS, *CLUTTER],
    "acme/pooled": [*SETTINGS, *MODULES, "model.safetensors", "2_Dense/pytorch_model.bin"],
    "acme/adapter": [*ADAPTER, "README.md", "checkpoint-1/adapter_model.safetensors"],
    "acme/gated": [*SETTINGS, "model.safetensors"],
    "acme/astray": ["../../../../up.gguf", "/root.gguf", "..\\up.gguf", "C:drive.gguf"],
}


def index_of(*shards):
    return json.dumps({"weight_map": {f"t{n}": shard for n, shard in enumerate(shards)}}).encode()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repo, _, file = self.path.removeprefix("/api/models").lstrip("/").partition("/resolve/")
        file = file.partition("/")[2]
        status, body, headers = 200, self.server.contents.get(file, file.encode()), {}
        headers["ETag"] = hashlib.sha256(body).hexdigest()
        token = self.headers["Authorization"]
        self.server.tokens.add(token)
        if repo not in REPOSITORIES:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not file:
            siblings = [{"rfilename": name} for name in REPOSITORIES[repo]]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
        elif repo == "acme/gated" and token != "Bearer hf_mine":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        elif self.server.storage and file.endswith(".gguf"):
            headers |= {"Location": self.server.storage + self.path, "X-Linked-Size": len(body)}
            status, body = 302, b""
        elif (wanted := self.headers["Range"]) and self.server.serves_ranges:
            first, last = wanted.removeprefix("bytes=").split("-")
            status, body = 206, body[int(first) : int(last or len(body)) + 1]
        headers["X-Repo-Commit"] = COMMIT
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            if file and self.server.cuts:
                body = body[: self.server.cuts.pop(0)]
            if file and self.server.garbled:
                body, self.server.garbled = bytes(len(body)), self.server.garbled - 1
            self.server.sent += len(body) * bool(file)
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@contextlib.contextmanager
def serving():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests, server.tokens, server.serves_ranges = [], set(), True
        server.cuts, server.sent = [], 0  # The bytes after which each next connection closes.
        server.garbled, server.storage = 0, None  # How many replies are zeros; where files are.
        server.contents = {INDEX: index_of(*SHARDS[:2]), "config.json": b"{}"}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with serving() as server:
        monkeypatch.setattr(time, "sleep", lambda _, sleep=time.sleep: sleep(0.001))
        monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1000)
        monkeypatch.setattr(repository, "access", repository.Access())
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        yield server


def downloaded(tmp_path):
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    return sorted(p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("model", "weights", "result", "files"),
    [
        ("acme/single", True, COMMIT, [*SETTINGS, "model.safetensors"]),
        ("acme/single", False, COMMIT, SETTINGS),
        ("acme/pooled", True, COMMIT, [*SETTINGS, *MODULES, "model.safetensors"]),
        ("acme/single/q4.gguf", True, "q4.gguf", ["q4.gguf"]),
        ("acme/sharded", True, COMMIT, [*SETTINGS, *SHARDS]),
        ("hf://acme/typed", True, TYPED[2], TYPED[2:3]),
        ("hf://acme/sharded", True, COMMIT, [*SETTINGS, *SHARDS]),
        ("acme/typed:f16", True, TYPED[1], TYPED[1:2]),
        ("acme/typed:q8_0", True, TYPED[-2], TYPED[-2:]),
        ("acme/one", True, "q4.gguf", ["q4.gguf"]),
        ("acme/one", False, "q4.gguf", ["q4.gguf"]),
        ("acme/single:Q4", True, "q4.gguf", ["q4.gguf"]),
        (f"acme/many/{SPLIT[1]}", True, SPLIT[0], SPLIT),
        (f"acme/many/{SPLIT[0]}", False, SPLIT[0], SPLIT[:1]),
    ],
)
def test_fetches_only_what_is_needed_and_then_works_offline(
    hub, tmp_path, capsys, model, weights, result, files
):
    path = locate(model, weights=weights)
    assert path.exists()
    assert path.match(result)
    assert downloaded(tmp_path) == sorted(files)
    assert capsys.readouterr().out == ""
    hub.shutdown()
    hub.server_close()
    assert locate(model, weights=weights) == path


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("acme/many", f"name one:\n  acme/many/{SPLIT[0]}\n  acme/many/q4.gguf\n  acme/many/q8"),
        ("acme/one/q5.gguf", "there is no q5.gguf; it has:\n  acme/one/q4.gguf"),
        ("acme/typed:Q4_K", "no GGUF file is of the type Q4_K; it has:\n  acme/typed/Q8_0/m"),
        ("acme/pickled", "no safetensors weights"),
        ("acme/gated", "acme/gated: the repository is gated"),
        ("acme/typo", "acme/typo: .*no such model on the hub"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(InputError, match=message):
        locate(model)


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("model-3.safetensors", r"there is no model-3\.safetensors, which its index names"),
        ("original/model.safetensors", "files of this folder"),
        ("../model-1.safetensors", "files of this folder"),
        ("/model-1.safetensors", "files of this folder"),
    ],
)
def test_a_bad_index_is_refused_before_any_shard_downloads(hub, tmp_path, shard, message):
    hub.contents[INDEX] = index_of(SHARDS[0], shard)
    with pytest.raises(InputError, match=message):
        locate("acme/sharded")
    assert downloaded(tmp_path) == ["config.json", INDEX]


def test_offline_with_a_shard_missing(tmp_path, monkeypatch):
    (locate("acme/sharded") / SHARDS[1]).unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"download from the hub failed.*offline"):
        locate("acme/sharded")


AWQ = {"quant_method": "awq"}
ROLES = {
    "model": lambda name, local: Model.load(name, "reference"),
    "drafter": lambda name, local: Model.load(local, "reference", drafting=Drafting(model=name)),
    "tower": lambda name, local: Model.load(local, "reference", mmproj=name),
}


@pytest.mark.parametrize("model", ["acme/single", "acme/sharded"])
@pytest.mark.parametrize(
    ("role", "config", "message"),
    [
        ("model", {"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ("model", {"model_type": "llava", "text_config": {"model_type": "x"}}, "unknown arch"),
        ("model", {"model_type": "llama", "quantization_config": AWQ}, "its weights are quantized"),
        ("drafter", {"model_type": "mamba"}, "unknown architecture 'mamba'"),
        ("drafter", {"model_type": "x_assistant"}, "unknown drafter 'x_assistant'"),
        ("tower", {"model_type": "paligemma", "vision_config": {"depth": 1}}, "unknown projector"),
        ("tower", {"model_type": "gemma4", "vision_config": {"depth": 1}}, "it does not match"),
    ],
)
def test_an_unsupported_folder_is_refused_by_its_config_alone(
    hub, tmp_path, tiny_llama, model, role, config, message
):
    hub.contents["config.json"] = json.dumps(config).encode()
    with pytest.raises(InputError, match=f"^{model}: {message}"):
        ROLES[role](model, tiny_llama())
    assert downloaded(tmp_path) == ["config.json"]


def test_gpt_oss_is_the_one_quantized_folder_that_downloads(hub, tmp_path):
    config = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    hub.contents["config.json"] = json.dumps(config).encode()
    locate("acme/single")
    assert "model.safetensors" in downloaded(tmp_path)


@pytest.mark.parametrize("serves_ranges", [True, False])
@pytest.mark.parametrize(
    ("role", "architecture", "message"),
    [
        ("model", "mamba", "unknown architecture 'mamba'"),
        ("drafter", "mamba", "unknown architecture 'mamba'"),
        ("tower", "clip", "unknown projector 'ldp'"),
    ],
)
def test_an_unsupported_gguf_is_refused_by_its_first_bytes(
    hub, tmp_path, write_gguf, tiny_llama, serves_ranges, role, architecture, message
):
    keys = {"clip.projector_type": "ldp", "tokenizer.ggml.tokens": ["long" * 100] * 1000}
    hub.contents[SPLIT[0]] = write_gguf(keys, architecture=architecture).read_bytes()
    hub.serves_ranges = serves_ranges
    with pytest.raises(InputError, match=message):
        ROLES[role](f"acme/many/{SPLIT[1]}", tiny_llama())
    assert not list(tmp_path.glob("cache/*/blobs/*"))


def test_a_supported_gguf_downloads_and_is_then_not_read_from_the_hub(hub, tiny_llama):
    hub.contents["q4.gguf"] = tiny_llama().read_bytes()
    assert open_parts("acme/one").architecture.layer_count == 2
    hub.requests.clear()
    assert open_parts("acme/one").architecture.layer_count == 2
    assert hub.requests == ["/api/models/acme/one", "/acme/one/resolve/main/q4.gguf"]


def test_offline_without_the_weights(monkeypatch):
    locate("acme/single", weights=False)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for model in "acme/single", "acme/sharded":
        with pytest.raises(InputError, match=r"download from the hub failed.*offline"):
            locate(model)


@pytest.mark.parametrize(
    "model", ["", "m", "m.gguf", "a/m.gguf", "./a/m", "../m", "/a/m", "a/b/c", "here/m"]
)
def test_a_mistyped_path_stays_off_the_network(hub, tmp_path, model):
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="no such file"):
        locate(model)
    assert hub.requests == []


def test_a_local_folder_wins_over_the_hub(hub, tmp_path):
    (tmp_path / "acme/single").mkdir(parents=True)
    assert locate("acme/single").samefile(tmp_path / "acme/single")
    assert hub.requests == []


def test_local_models_do_not_import_the_client():
    code = (
        "import sys, opdock_llm.files as f; f.locate('.'); print('huggingface_hub' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_the_default_file_and_its_companions():
    assert best_model(["a-F16.gguf", "b-Q8_0.gguf"], "") == "b-Q8_0.gguf"
    assert best_model(["a-F16.gguf", "b-Q5_0.gguf"], "") == "a-F16.gguf"
    names = ["m.imatrix.gguf", "imatrix_m.gguf", "m-Q4_0-imatrix.gguf", "eagle3-m.gguf"]
    assert models_among(names) == ["m-Q4_0-imatrix.gguf"]
    names = ["mmproj-Q4_0.gguf", "a/mmproj-F32.gguf", "b/c/mmproj-Q4_0.gguf"]
    assert best_companion(names, "a/m-Q4_0.gguf", "mmproj") == names[1]
    assert best_companion(names, "b/m-Q4_0.gguf", "mmproj") == names[0]
    assert companion_of("hf://acme/typed", "mmproj") == "hf://acme/typed/mmproj-m-Q8_0.gguf"
    assert companion_of("acme/typed:BF16", "mmproj") == "hf://acme/typed/mmproj-m-F16.gguf"
    assert companion_of("acme/typed", "mmproj") is None


WEIGHTS = bytes(range(256)) * 400


def interrupt(hub):
    hub.contents["q4.gguf"], hub.cuts = WEIGHTS, [30_000] + [0] * 20
    with pytest.raises(InputError, match=r"stopped at 30,000 of 102,400 bytes .* resumes it"):
        locate("acme/one")
    hub.cuts = []


def test_a_cut_connection_is_resumed(hub):
    hub.contents["q4.gguf"], hub.cuts = WEIGHTS, [30_000, 0, 30_000]
    assert locate("acme/one").read_bytes() == WEIGHTS
    assert hub.sent == len(WEIGHTS)


@pytest.mark.parametrize("fault", [None, "no ranges", "damaged"])
def test_the_next_run_resumes_a_download(hub, tmp_path, fault):
    interrupt(hub)
    hub.serves_ranges, (partial,) = fault != "no ranges", tmp_path.glob("cache/*/blobs/*")
    if fault == "damaged":
        partial.write_bytes(bytes(30_000))
    assert locate("acme/one").read_bytes() == WEIGHTS
    assert (hub.sent == len(WEIGHTS)) == (fault is None)
    assert not partial.exists()


def test_a_file_that_changed_is_not_joined_to_the_old_ones_start(hub):
    interrupt(hub)
    hub.contents["q4.gguf"] = WEIGHTS[::-1]
    assert locate("acme/one").read_bytes() == WEIGHTS[::-1]


def test_a_corrupt_download_stays_out_of_the_cache(hub, tmp_path):
    hub.contents["q4.gguf"], hub.garbled = WEIGHTS, 1
    with pytest.raises(InputError, match=r"q4\.gguf does not have the hash"):
        locate("acme/one")
    assert not list(tmp_path.glob("cache/*/blobs/*"))
    assert locate("acme/one").read_bytes() == WEIGHTS


def test_two_downloads_at_once_fetch_the_file_once(hub):
    hub.contents["q4.gguf"], hub.cuts = WEIGHTS, [10_000] * 9
    with ThreadPoolExecutor() as pool:
        assert [x.read_bytes() for x in pool.map(locate, ["acme/one"] * 2)] == [WEIGHTS] * 2
    assert hub.sent == len(WEIGHTS)


def test_the_disk_must_have_room_for_the_rest_of_a_download(hub, tmp_path, monkeypatch):
    interrupt(hub)
    usage, free = shutil.disk_usage(tmp_path), 70_000
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    with pytest.raises(InputError, match=r"q4\.gguf.*its disk has .* free"):
        locate("acme/one")
    assert hub.sent == 30_000
    free = 80_000
    assert locate("acme/one").read_bytes() == WEIGHTS


def test_a_cache_without_links_holds_a_file_once(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.file_download.are_symlinks_supported", lambda *_: False)
    hub.contents["q4.gguf"] = WEIGHTS
    assert locate("acme/one").read_bytes() == WEIGHTS
    assert not list(tmp_path.glob("cache/*/blobs/*"))


def test_the_token_does_not_follow_a_redirect(hub):
    repository.access.token = "hf_mine"
    with serving() as storage:
        hub.storage, storage.cuts = f"http://127.0.0.1:{storage.server_port}", [10, 30_000]
        hub.contents["q4.gguf"] = storage.contents["q4.gguf"] = WEIGHTS
        assert locate("acme/one", check=lambda _: None).read_bytes() == WEIGHTS
    assert (hub.tokens, storage.tokens) == ({"Bearer hf_mine"}, {None})


def test_names_that_lead_out_of_the_cache_are_not_fetched(hub):
    with pytest.raises(InputError, match="no GGUF file"):
        locate("hf://acme/astray")
    assert hub.requests == ["/api/models/acme/astray"]


@pytest.mark.parametrize("command", ["serve", "run", "plan", "bench"])
def test_each_command_takes_its_model_from_hf(monkeypatch, command):
    monkeypatch.setenv("LLAMA_ARG_PORT", "0")
    with pytest.raises(InputError, match="no GGUF file is of the type Q2_K"):
        application()([command, "-hf", "acme/typed:Q2_K"], standalone_mode=False)


def test_a_token_opens_a_gated_repository():
    assert locate(ModelFlags(hf_repo="acme/gated", hf_token="hf_mine").path).is_dir()


def test_hf_loads_a_model_and_its_drafter_and_then_does_so_offline(
    hub, tmp_path, tiny_llama, write_gguf, capsys
):
    (tmp_path / "acme").mkdir()
    hub.contents |= dict.fromkeys([TYPED[2], "q8.gguf"], tiny_llama().read_bytes())
    projector = write_gguf({"clip.projector_type": "martian"}, architecture="clip")
    hub.contents["mmproj-m-Q8_0.gguf"] = projector.read_bytes()
    flags = {"hf_repo": "acme/typed", "draft_repo": "acme/many:Q8", "device": "reference"}
    for offline in False, True:
        hub.requests.clear()
        with ModelFlags(**flags, offline=offline).plan() as planned:
            assert planned.parts.file.path.name == TYPED[2]
            assert planned.parts.drafter.layer_count == 2
        assert bool(hub.requests) != offline
    assert "'martian'" in capsys.readouterr().err
    with pytest.raises(InputError, match="--offline is given"):
        ModelFlags(**flags, hf_file=TYPED[0], offline=True).plan()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"hf_repo": "acme"}, "-hf takes USER/REPO"),
        ({"hf_repo": "acme/one/q4.gguf"}, "-hf takes USER/REPO"),
        ({"hf_repo": "acme/one", "hf_file": "config.json"}, "must be a GGUF file"),
        ({"hf_repo": "acme/one", "model": "m.gguf"}, "both name a model"),
        ({"hf_file": "q4.gguf"}, "--hf-file needs a repository"),
    ],
)
def test_misused_flags(hub, flags, message):
    with pytest.raises(InputError, match=message):
        ModelFlags(**flags).plan()
    assert hub.requests == []


def test_an_adapter_is_refused_by_its_settings_or_fetched_whole(hub, tmp_path):
    tensors = {f"m.lora_{side}.weight": np.ones((8, 8), np.float32) for side in "AB"}
    hub.contents |= {ADAPTER[0]: b'{"use_dora": true}', ADAPTER[1]: safetensors.numpy.save(tensors)}
    with pytest.raises(InputError, match="DoRA"):
        open_adapter("acme/adapter")
    assert downloaded(tmp_path) == ADAPTER[:1]
    shutil.rmtree(tmp_path / "cache")
    hub.contents[ADAPTER[0]] = b'{"lora_alpha": 16}'
    assert open_adapter("acme/adapter").factors["m.weight"].factor == 2
    assert downloaded(tmp_path) == ADAPTER
    with pytest.raises(InputError, match="this is no LoRA adapter"):
        open_adapter("acme/single")
    assert not list(tmp_path.glob("cache/*single/snapshots/*/model.safetensors"))
