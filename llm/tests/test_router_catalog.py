"""Router mode's list of models: `--models-dir`, presets, and the router's own flags."""

import json
import re
import shutil
from pathlib import Path

import pytest

from opdock import InputError, cli
from opdock_llm.commands import serve
from opdock_llm.commands.preset_keys import PresetKeys
from opdock_llm.server import router
from opdock_llm.server.router.preset_file import Pair

CLEAN = """version = 1
[*]
c = 512
[one]
model = a b/100%.gguf
ngl = 3
chat-template-kwargs = {"tag": "#1; two"}
"""


@pytest.fixture(scope="module")
def command():
    return cli.application().commands["serve"]


@pytest.fixture
def listed(command, tmp_path, monkeypatch):
    """Gives the entries that a router would start with, by name."""
    catalogs = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(router, "route", lambda catalog, *_, **__: catalogs.append(catalog))

    def start(preset=None, *words):
        if preset is not None:
            Path("p.ini").write_bytes(preset if isinstance(preset, bytes) else preset.encode())
            words += "--models-preset", "p.ini"
        context = command.make_context("serve", ["--port", "0", *words])
        serve(**context.params, invocation=context)
        return {entry.name: entry for entry in catalogs.pop().entries}

    return start


@pytest.fixture
def values(command):
    """Gives the flags that an entry's process would read."""
    return lambda entry: command.make_context("serve", list(entry.arguments)).params


def touch(*names):
    for path in map(Path, names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("{}")


def test_a_folder_is_read_as_llama_server_reads_it(listed, values):
    touch(
        *("m/a.v1.gguf", "m/mmproj-a.gguf", "m/._a.v1.gguf", "m/notes.txt", "m/none/x.bin"),
        *("m/eye/eye.gguf", "m/eye/mmproj-F16.gguf", "m/eye/mtp-eye.gguf"),
        *("m/big/b-00002-of-00002.gguf", "m/big/b-00001-of-00002.gguf", "m/big/a.gguf"),
        *("m/hf/config.json", "m/hf/model.safetensors"),
    )
    entries = listed(None, "--models-dir", "m")
    files = {
        name: [Path(x).name for k in ("model_flag", "mmproj", "draft_model") if (x := values(e)[k])]
        for name, e in entries.items()
    }
    assert files == {
        "a.v1": ["a.v1.gguf"],
        "big": ["b-00001-of-00002.gguf"],
        "eye": ["eye.gguf", "mmproj-F16.gguf", "mtp-eye.gguf"],
        "hf": ["hf"],
    }
    assert [name for name, entry in entries.items() if entry.sees_images] == ["eye"]
    with pytest.raises(InputError, match="--models-dir absent: No such"):
        listed(None, "--models-dir", "absent")


def test_a_model_sees_images_if_it_has_a_tower_inside_that_opdock_runs(listed, write_gguf):
    touch("m/smol/model.safetensors", "m/pixtral/model.safetensors")
    for name, kind in ("smol", "idefics3"), ("pixtral", "mistral3"):
        config = {"model_type": kind, "vision_config": {"patch_size": 16}}
        Path("m", name, "config.json").write_text(json.dumps(config))
    for name, key in ("ollama", "gemma3.vision.block_count"), ("text", "gemma3.block_count"):
        shutil.copy(write_gguf({key: 2}, {}, architecture="gemma3"), f"m/{name}.gguf")
    entries = listed(None, "--models-dir", "m")
    assert {name for name, entry in entries.items() if entry.sees_images} == {"ollama", "smol"}


def test_the_command_line_beats_a_section_then_the_shared_one_then_variables(
    listed, values, monkeypatch
):
    touch("m/a.gguf", "m/b.gguf")
    for name, value in {"ARG_MLOCK": "1", "ARG_BATCH": "8", "API_KEY": "sesame"}.items():
        monkeypatch.setenv(f"LLAMA_{name}", value)
    preset = "[a]\nLLAMA_ARG_CTX_SIZE=2\nnp=2\nmlock=off\nalias=x, y\n[*]\nctx-size=1\nparallel=1"
    a, b = listed(preset, "--models-dir", "m", "-np", "8", "--api-key", "other").values()
    assert [(values(x)["context"], values(x)["parallel"]) for x in (a, b)] == [(2, 8), (1, 8)]
    assert "--parallel" in a.arguments  # Though 8 is the default.
    assert ["LLAMA_ARG_MLOCK" in x.environment for x in (a, b)] == [False, True]
    assert (a.environment["LLAMA_ARG_BATCH"], a.names) == ("8", ["a", "x", "y"])
    assert "LLAMA_API_KEY" not in a.environment
    assert not {"sesame", "other"} & {*a.arguments}


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace("\n", "\r").encode("utf-16"),
        CLEAN.replace("\n", " \t; a [note]\n\n# more\n   ").replace(" = ", "\t=  "),
        CLEAN.replace(" = ", "=").replace("512", "512#tokens").replace("[one]", "[ one ]"),
        CLEAN.replace("a b/100%.gguf", '"a b/100%.gguf" # it').replace("512", "'512'"),
        CLEAN.replace("version", "VERSION").replace("model", "Model").replace("ngl", "NGL"),
        CLEAN.replace("{", "'{").replace("}", "}'").replace("ngl", "--n-gpu-layers"),
    ],
)
def test_a_preset_as_people_save_it_is_the_clean_one(listed, saved):
    arguments = ["--ctx-size", "512", "--model", "a b/100%.gguf", "--n-gpu-layers", "3"]
    arguments += "--chat-template-kwargs", '{"tag": "#1; two"}'
    assert listed(saved)["one"].arguments == listed(CLEAN)["one"].arguments == arguments


@pytest.mark.parametrize(
    "path", [r"C:\new\table\m.gguf", "C#/a;b.gguf", "--api-key", "a.gguf --port 1", "$(x) %(c)s"]
)
def test_a_value_stays_text(listed, values, path):
    touch("C#/a;b.gguf")
    flags = values(listed(f"[one]\nm = {path}\nc = 64")["one"])
    assert (flags["model_flag"], flags["context"], flags["port"]) == (path, 64, 8080)


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("warmup = False", ["--no-warmup"]),
        ("no-warmup = true", ["--no-warmup"]),
        ("no-cache-prompt = 0", ["--cache-prompt"]),
        ("LLAMA_ARG_NO_CACHE_PROMPT = 1", ["--no-cache-prompt"]),
        ("context-shift = false", []),
        ("ctx_size = 1", ["--ctx-size", "1"]),
        ("lora = a\nlora = b", ["--lora", "a", "--lora", "b"]),
        ("dry-sequence-breaker = a\n" * 2, ["--dry-sequence-breaker", "a"] * 2),
        ("LLAMA_ARG_FLASH_ATTN = On", ["--flash-attn", "on"]),
        ("mlock = no", []),
        ("mmproj =", []),
        ("port = 1", []),
        ("tools = all", []),
        ("Cb = ff", ["--cpu-mask-batch", "ff"]),
        ("LLAMA_ARG_ENDPOINT_METRICS = 1", ["--metrics"]),
        ("mirostat = 0", ["--mirostat", "0"]),
        ("samplers = top_k;temp ; two", ["--samplers", "top_k;temp"]),
        (
            "spec-type=draft-simple\nhfd=o/n",
            ["--spec-type", "draft-simple", "--spec-draft-hf", "o/n"],
        ),
    ],
)
def test_switches_and_variables_as_keys(listed, line, arguments):
    assert listed(f"[one]\nm = a\n{line}")["one"].arguments[2:] == arguments


@pytest.mark.parametrize(
    ("line", "note"),
    [
        ("reasoning-budget-message = Stop; answer", "`;` starts a comment"),
        ("reasoning-budget-message = See step #1", "`#` starts a comment"),
        ("alias = C#", "`#` starts a comment"),
        ("c = 1\nctx-size = 2", "replaces the section's earlier value"),
        ('reasoning-budget-message = "Stop; answer" ; why\nc = 1 ; tokens', None),
    ],
)
def test_no_text_of_a_preset_is_lost_silently(listed, caplog, line, note):
    touch("a")
    listed(f"[one]\nm = a\n{line}")
    assert [note in message for message in caplog.messages] == ([True] if note else [])


def test_an_encoder_is_known_before_it_loads(listed, write_gguf):
    touch("m/folder/model.safetensors")
    Path("m/folder/config.json").write_text('{"model_type": "bert"}')
    for name in "bert", "llama":
        shutil.copy(write_gguf({}, {}, architecture=name), f"m/{name}.gguf")
    entries = listed("[both]\nm = m/llama.gguf\nembeddings = true", "--models-dir", "m").values()
    assert [x.name for x in entries if x.generates] == ["both", "llama"]
    assert [x.name for x in entries if x.embeds] == ["bert", "both", "folder"]


def test_a_hub_token_is_no_argument(listed):
    for entry in (
        listed("[a]\nhf=o/n\nhft=sesame")["a"],
        listed("[a]\nhf=o/n", "-hft", "sesame")["a"],
    ):
        assert (entry.arguments, entry.environment["HF_TOKEN"]) == (["--hf-repo", "o/n"], "sesame")


def test_a_section_may_be_named_for_a_repository(listed):
    entries = listed("[o/n:UD-q4_k_xl]\nc = 8\n[o/n:UD-Q8_0]\n[o/n:Q8_0]\nsleep-idle-seconds = 5")
    assert [(x.names, x.arguments[-2:], x.idle_seconds) for x in entries.values()] == [
        (["o/n:Q8_0"], ["--hf-repo", "o/n:Q8_0"], 5),
        (["o/n:UD-Q8_0"], ["--hf-repo", "o/n:UD-Q8_0"], None),
        (["o/n:UD-q4_k_xl", "o/n:Q4_K_XL"], ["--hf-repo", "o/n:UD-q4_k_xl"], None),
    ]


def test_a_section_replaces_a_shared_flag_that_sets_the_same_thing(listed):
    shared = "[*]\nrope-scale = 2\nchat-template-file = absent\n"
    entry = listed(shared + "[a]\nm = a\nrope-freq-scale = 0.25\nchat-template = chatml")["a"]
    assert sorted(entry.arguments[::2]) == ["--chat-template", "--model", "--rope-freq-scale"]


REFUSED = {
    *("help", "version", "cache-list", "completion-bash", "list-devices"),
    *("control-vector", "control-vector-scaled", "control-vector-layer-range", "logit-bias"),
    *("json-schema", "json-schema-file", "reverse-prompt", "special", "spm-infill", "escape"),
    *("context-shift", "no-jinja", "skip-chat-parsing", "spec-synth-len", "spec-synth-rates"),
    *("rpc", "ple", "model-url", "docker-repo", "mmproj-url", "tts-lang", "tts-voice"),
    *("connect", "connect-code", "allow-unauthenticated-tools"),
    *("media-allow-private-urls", "ui-mcp-proxy-allow-private-urls"),
}
"""The rows of llama-server's table of flags that have a spelling which opdock refuses."""


@pytest.mark.slow
def test_each_of_llama_servers_flags_and_variables_is_a_key(command, llama_cpp_source):
    keys = PresetKeys(command.make_context("serve", []), serve)
    readme = (llama_cpp_source / "tools/server/README.md").read_text("utf-8")
    rows, unknown = re.findall(r"^\| `(-[^`]*)` \|(.*)", readme, re.MULTILINE), []
    for usage, text in rows:
        names = re.findall(r"(?:^| )--?([a-zA-Z][\w.-]*)", usage)
        if REFUSED & {*names} or re.search("has been removed|can download weights", text):
            continue
        for key in names + re.findall(r"env: (LLAMA_\w+)", text):
            try:
                keys.read(Pair(key, "0", key))
            except InputError:
                unknown.append(key)
    assert len(rows) > 200
    assert unknown == []


def test_keys_that_are_no_flags(listed, caplog):
    preset = "[*]\nstop-timeout=3\ndedup-cache-models=1\n[a]\nhf=o/n:Q8_0\nload-on-startup=true\n"
    a, b, _ = listed(preset + "[b]\nhfr=o/n\nhff=f.gguf\ntags=x,y\n[c]\nm=gone.gguf").values()
    assert (a.arguments, a.load_on_startup, a.stop_seconds) == (["--hf-repo", "o/n:Q8_0"], True, 3)
    assert (b.arguments, b.load_on_startup) == (["--hf-repo", "o/n", "--hf-file", "f.gguf"], False)
    assert b.tags == ["x", "y"]
    assert caplog.messages == [
        "warning: p.ini, line 12: [c] m: there is no gone.gguf, so c cannot load"
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (
            "ctx-sise = 1",
            "line 3: [one] ctx-sise: `opdock serve` has no such flag; the nearest is ctx-",
        ),
        ("c = many", "[one] c: "),
        ("np = 0\nc = 1", "[one] np: parallel must be"),
        ("top-p = 7\nc = 1", "[one] top-p: "),
        ("ctk = q9\nc = 1", "[one] ctk: -ctk must be"),
        ("ngl = most", "[one] ngl: -ngl must be"),
        ("spec-type = draft-simple", "[one] spec-type: "),
        ("chat-template-kwargs = {", "[one] chat-template-kwargs: "),
        ("c = 1\n[*]\nc = -1", "line 5: [*] c: "),
        ("hf = name-alone", "[one] hf: -hf takes USER/REPO"),
        ("hfd = name-alone", "[one] hfd: -hfd takes USER/REPO"),
        ("lora-scaled = a.gguf", "[one] lora-scaled: "),
        ("reranking = 1\npooling = cls", "[one] pooling: --reranking conflicts"),
        ("override-kv = a=b", "[one] override-kv: "),
        ("mirostat = 2", "[one] mirostat: opdock lacks"),
        ("samplers = top_j", "[one] samplers: "),
        ("chat-template = qwen", "[one] chat-template: "),
        ("mlock = maybe", "[one] mlock: must be true or false"),
        ("context-shift = true", "[one] context-shift: "),
        ("stop-timeout = soon", "[one] stop-timeout: must be"),
        ("api-key = sesame", "[one] api-key: only the router's"),
        ("api-key sesame", "line 3: in [one], expected"),
        ("alias = a\x1b", "line 3: a line may have"),
        ("version = 2", "the version is '2'"),
        ("[two]\nc = 1", "[two] has no `model` key"),
        ("[two]\nm = a\nalias = one", "[one] and [two] are both called 'one'"),
        ("[two]\nm = a\n[*]\nload-on-startup = 1", "2 models have load-on-startup"),
    ],
)
def test_a_bad_preset_is_refused_at_start_with_its_place(listed, lines, message):
    with pytest.raises(InputError, match=re.escape(message)) as caught:
        listed(f"[one]\nm = a\n{lines}", "--models-max", "1")
    assert "sesame" not in str(caught.value)
