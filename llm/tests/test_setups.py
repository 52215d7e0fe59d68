"""llama-server's command lines from real fault reports start `opdock serve`, and it answers."""

import base64
import itertools
import re
import shlex

import pytest

from opdock import cli

from .architectures.assistants import assistant_gguf
from .seeing import models as seeing
from .serving.running import in_process

pytestmark = pytest.mark.usefixtures("needs_cpu")

SETUPS = {
    "G1: Gemma 4, drafter, four GPUs": ("gemma4", "cpu,cpu,cpu,cpu"),
    "G1: the same on two": ("gemma4", "cpu,cpu"),
    "G2: LFM2 or Qwen3.5, integrated GPU": ("qwen35", "cpu+lazy"),
    "G3: Qwen3.5, six clients": ("qwen35", "cpu,cpu"),
    "G4: Gemma 4, long chats": ("gemma4", "cpu"),
    "G4: partial offload": ("gemma4", "cpu"),
    "G5: Gemma 4 with experts, Vulkan": ("gemma4moe", "cpu"),
}
"""The model and the devices that stand in for each report's."""
QUICK = "G1: the same on two", "G2: LFM2 or Qwen3.5, integrated GPU"


@pytest.fixture(scope="module")
def lines(shared):
    """By set-up: its flags, and then those with each further one that was also tried."""
    rows = re.findall(
        r"^\| (G.*?) \| (.*) \|$", (shared / "llama-server-flags.md").read_text(), re.M
    )
    spans = {name: re.findall("`(.*?)`", cell) for name, cell in rows}
    assert spans.keys() == SETUPS.keys()
    return {name: [line, *(f"{line} {x}" for x in more)] for name, (line, *more) in spans.items()}


def test_every_reported_line_is_parsed(lines):
    serve = cli.application().commands["serve"]
    for line in itertools.chain(*lines.values()):
        serve.make_context("serve", shlex.split(line))


@pytest.mark.parametrize(
    "setup", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in SETUPS]
)
def test_a_reported_line_starts_and_answers(
    lines, write_gguf, byte_level_metadata, tmp_path, setup
):
    name, devices = SETUPS[setup]
    text = seeing.CONFIGS[name]["text_config"] | {"max_position_embeddings": 262144}
    config = seeing.CONFIGS[name] | {"text_config": text}
    (template := tmp_path / "t.jinja").write_text("{{ messages[-1].content }}")
    values = {"T": template, "H": "127.0.0.1", "8080": 0}
    values["M"] = seeing.text_gguf(write_gguf, byte_level_metadata, config)
    values["P"] = seeing.mmproj(write_gguf, config)
    values["D"] = assistant_gguf(write_gguf, text) if name == "gemma4" else None
    url = "data:image/png;base64," + base64.b64encode(seeing.saved(seeing.picture(0))).decode()
    for words in map(shlex.split, lines[setup]):
        content = [{"type": "text", "text": "hello"}]
        content += [{"type": "image_url", "image_url": {"url": url}}] * ("P" in words)
        with in_process(*(values.get(x, x) for x in words), "--device", devices) as server:
            for _ in range(2):
                answer = server.chat(
                    [{"role": "user", "content": content}], max_tokens=8, ignore_eos=True
                )
                assert answer["usage"]["completion_tokens"] == 8
            metrics = server.metrics()
            assert metrics["failed_steps_total"] == 0
            assert bool(metrics["draft_tokens_total"]) == ("D" in words)
