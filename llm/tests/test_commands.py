import json

import pytest

pytestmark = pytest.mark.usefixtures("needs_cpu")

QUESTION = "What is the capital of France?"


@pytest.mark.parametrize("quant", ["q8_0", "q4_0"])
def test_a_real_model_answers(opdock, smollm, quant):
    result = opdock("run", smollm, "--quant", quant, "-p", QUESTION, "-n", 12, "--temp", 0)
    assert (result.returncode, result.stderr) == (0, "")
    assert "Paris" in result.stdout


def test_a_chat_remembers_its_turns(opdock, smollm):
    lines = "\N{BYTE ORDER MARK}My dog is called Biscuit.\r\n\r\nWhat is my dog called?"
    result = opdock("run", smollm, "--temp", 0, "-n", 16, stdin=lines)
    assert "Biscuit" in result.stdout.strip().splitlines()[-1]


def test_raw_text_is_continued(opdock, smollm):
    result = opdock("run", smollm, "--raw", "-p", "1, 2, 3, 4,", "-n", 5, "--temp", 0)
    assert result.stdout == " 5, 6\n"


def test_plan_shows_memory_and_decompositions(opdock, tiny_llama):
    shown = opdock("plan", tiny_llama(), "--device", "cpu+minimal").stdout
    assert "cpu+minimal: needs" in shown
    assert "attention is decomposed on cpu+minimal" in shown
    assert "256 B a token" in shown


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
        (["absent.gguf"], "no such file"),
        (["cut.gguf"], "cut short"),
        (["page.gguf"], "web page"),
        ([tiny_llama(architecture="mamba")], "unknown architecture 'mamba'"),
        ([good, "--device", "tpu"], "unknown device 'tpu'"),
        ([good, "--quant", "q3"], "quant must be one of"),
        ([good, "--temp", -1], "temperature must be"),
    ]:
        message = refused("run", *arguments, "-p", "hello")
        assert cause in message
        assert message.count("\n") == 1
    assert "of KV cache" in refused("bench", good, "--depth", 10**12)
