"""The real hub client against a stand-in for the hub, on loopback."""

import hashlib
import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from opdock import InputError
from opdock_llm.files import locate

COMMIT = "c" * 40
SETTINGS = ["config.json", "tokenizer.json"]
CLUTTER = ["README.md", "onnx/model.onnx", "original/model.safetensors", "pytorch_model.bin"]
SHARDS = ["model-1.safetensors", "model-2.safetensors", "model.safetensors.index.json"]
SPLIT = ["big/m-00001-of-00002.gguf", "big/m-00002-of-00002.gguf"]
REPOSITORIES = {
    "acme/single": [*SETTINGS, *CLUTTER, "model.safetensors", "q4.gguf"],
    "acme/sharded": [*SETTINGS, *CLUTTER, *SHARDS, "consolidated.safetensors"],
    "acme/one": ["config.json", "q4.gguf", "mmproj-f16.gguf", "mtp-q4.gguf", "imatrix.gguf"],
    "acme/many": ["q4.gguf", "q8.gguf", *SPLIT],
    "acme/pickled": [*SETTINGS, *CLUTTER],
    "acme/gated": [*SETTINGS, "model.safetensors"],
}


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        repo, _, file = self.path.removeprefix("/api/models").lstrip("/").partition("/resolve/")
        status, body, headers = 200, file.partition("/")[2].encode(), {}
        if repo not in REPOSITORIES:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif not file:
            siblings = [{"rfilename": name} for name in REPOSITORIES[repo]]
            body = json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode()
        elif repo == "acme/gated":
            status, headers = 403, {"X-Error-Code": "GatedRepo"}
        headers |= {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        self.send_response(status)
        for header in (headers | {"Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_HEAD(self):
        self.do_GET()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def downloaded(tmp_path):
    (snapshot,) = tmp_path.glob("cache/*/snapshots/*")
    return sorted(p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file())


@pytest.mark.parametrize(
    ("model", "weights", "result", "files"),
    [
        ("acme/single", True, COMMIT, [*SETTINGS, "model.safetensors"]),
        ("acme/single", False, COMMIT, SETTINGS),
        ("acme/single/q4.gguf", True, "q4.gguf", ["q4.gguf"]),
        ("acme/sharded", True, COMMIT, [*SETTINGS, *SHARDS]),
        ("acme/one", True, "q4.gguf", ["q4.gguf"]),
        ("acme/one", False, "q4.gguf", ["q4.gguf"]),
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
        ("acme/pickled", "no safetensors weights"),
        ("acme/gated", "acme/gated: the repository is gated"),
        ("acme/typo", "acme/typo: .*no such model on the hub"),
    ],
)
def test_refusals(model, message):
    with pytest.raises(InputError, match=message):
        locate(model)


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
