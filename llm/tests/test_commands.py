import json

import pytest

from opdock import InputError, OpdockError, cli, ops

pytestmark = pytest.mark.usefixtures("needs_cpu")

QUESTION = "What is the capital of France?"


def call(name, *words):
    """Runs a command in this process, which is far quicker than starting one."""
    command = cli.application().commands[name]
    command.invoke(command.make_context(name, list(map(str, words))))


@pytest.mark.parametrize("quant", ["q8_0", pytest.param("q4_0", marks=pytest.mark.slow)])
def test_a_real_model_answers(opdock, smollm, quant):
    flags = "--quant", quant, "--device", "cpu", "-n", 12, "--temp", 0
    result = opdock("run", smollm, "-p", QUESTION, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Paris" in result.stdout


@pytest.mark.slow
def test_a_chat_remembers_its_turns(opdock, smollm):
    lines = "\N{BYTE ORDER MARK}My dog is called Biscuit.\r\n\r\nWhat is my dog called?"
    result = opdock("run", smollm, "--temp", 0, "-n", 16, stdin=lines)
    assert "Biscuit" in result.stdout.strip().splitlines()[-1]


@pytest.mark.slow
def test_raw_text_is_continued(opdock, smollm):
    result = opdock("run", smollm, "--raw", "-p", "1, 2, 3, 4,", "-n", 5, "--temp", 0)
    assert result.stdout == " 5, 6\n"


def test_a_chat_keeps_its_history_and_raw_text_skips_the_template(tiny_llama, monkeypatch):
    template = "{{ raise_exception(messages | map(attribute='role') | join(' ')) if messages[1] }}x"
    path = tiny_llama(metadata={"tokenizer.chat_template": template})
    monkeypatch.setattr("opdock_llm.commands.running.input_lines", lambda _: ["a", "b"])
    call("run", path, "-dev", "cpu", "-n", 1, "--raw")
    with pytest.raises(InputError, match="user assistant user"):
        call("run", path, "-dev", "cpu", "-n", 1)


def test_run_counts_its_drafts(opdock, tiny_llama):
    flags = "-md", (path := tiny_llama()), "--spec-always", "--draft-max", 3
    result = opdock("run", path, *flags, "-p", "abc", "-n", 9, "--temp", 0)
    assert result.stderr.endswith("6 tokens were drafted, and 6 kept\n")


def test_plan_shows_memory_and_decompositions(opdock, tiny_llama):
    shown = opdock("plan", tiny_llama(), "--device", "cpu+minimal").stdout
    assert "cpu+minimal: needs" in shown
    assert "attention is decomposed on cpu+minimal" in shown
    assert "256 B a token" in shown
    tight = opdock("plan", tiny_llama(), "-c", 8 * 2048, "-np", 8, "--state-budget", 1).stdout
    assert "16,384 tokens over all requests: 4.2 MiB, which takes --state-budget 5" in tight


def test_bench_prints_json(opdock, tiny_llama):
    flags = "--prompt", 20, "--gen", 3, "--depth", 70, "--parallel", 2, "--device", "cpu", "--json"
    report = json.loads(opdock("bench", tiny_llama(), *flags).stdout)
    assert min(report["prefill"], report["decode"]) > 0
    assert (report["device"], report["depth"]) == ("cpu", 70)


def test_bad_input_gives_one_message(refused, tiny_llama, tmp_path):
    good = tiny_llama()
    (tmp_path / "cut.gguf").write_bytes(good.read_bytes()[:-100])
    (tmp_path / "page.gguf").write_text("<!DOCTYPE html><html>Not found</html>")
    for arguments, cause in [
        ([tmp_path / "absent.gguf"], "no such file"),
        ([tmp_path / "cut.gguf"], "cut short"),
        ([tmp_path / "page.gguf"], "web page"),
        ([tiny_llama(architecture="mamba")], "unknown architecture 'mamba'"),
        ([good, "--device", "tpu"], "unknown device 'tpu'"),
        ([good, "--quant", "q3"], "quant must be one of"),
        ([good, "--temp", -1], "temperature must be"),
    ]:
        with pytest.raises(OpdockError, match=cause) as caught:
            call("run", *arguments, "-p", "hello")
        assert "\n" not in str(caught.value)
    assert refused("run", "absent.gguf", "-p", "hello").count("\n") == 1
    assert "of KV cache" in refused("bench", good, "--depth", 10**12)


@pytest.mark.slow
def test_a_real_model_answers_on_the_template(opdock, smollm, demo):
    demo()
    result = opdock("run", smollm, "--device", "demo", "-p", QUESTION, "-n", 8, "--temp", 0)
    assert "Paris" in result.stdout
    assert "falls back" not in result.stderr


@pytest.mark.parametrize("device", ["cpu", "cpu+lazy+cramped"])
def test_diff_finds_nothing_on_a_right_device(opdock, tiny_llama, device):
    result = opdock("diff", tiny_llama(), "--device", device, "--quant", "q8_0")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "within their bounds" in result.stdout


def test_diff_names_the_first_wrong_op(opdock, tiny_llama, demo):
    demo("""
def matmul(a, b, out):
    out[...] = a @ b.mT * (1.001 if b.shape == (64, 96) else 1)
KERNELS["matmul"] = matmul
""")
    result = opdock("diff", tiny_llama(), "--device", "demo", "-p", "abc")
    assert result.returncode == 1
    assert "matmul(f32[2, 96], f32[64, 96]), with weight blk.0.ffn_down.weight" in result.stdout


def test_diff_finds_a_fault_that_only_whole_programs_have(opdock, tiny_llama, demo):
    demo("""
in_order = NumpyDevice.compile
NumpyDevice.compile = lambda self, steps: in_order(self, [*steps[:-2], *steps[:-3:-1]])
""")
    result = opdock("diff", tiny_llama(), "--device", "demo")
    assert result.returncode == 1
    assert "at 2 steps as one program" in result.stdout


def test_bench_times_a_models_ops(opdock, tiny_llama):
    rows = json.loads(opdock("bench", tiny_llama(), "--ops", "--prompt", 8, "--json").stdout)["ops"]
    (down,) = (row for row in rows if row["op"] == "matmul(f32[8, 96], f32[64, 96])")
    assert (down["flops"], down["bytes"]) == (2 * 8 * 96 * 64, 4 * (8 * 96 + 64 * 96 + 8 * 64))
    assert down["gflop_per_s"] > 0


def test_bench_times_every_op_without_a_model(opdock, refused):
    shown = opdock("bench", "--ops", "--prompt", 2, "--runs", 1, "--quant", "q4_0").stdout
    assert all(shown.count(f"  {op}") >= 2 for op in ops.ALL)
    assert "name a MODEL" in refused("bench")
