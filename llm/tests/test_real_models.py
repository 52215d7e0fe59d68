"""`opdock conform --model` and `opdock diff` name the steps that a faulty device gets wrong."""

import importlib.util
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from opdock import InputError, cli, open_device
from opdock_conformance.reports import stored, wholeness
from opdock_llm.commands.conforming import open_for_conform
from opdock_llm.measuring.diff import agrees

from .seeing.models import seeing_model

PLUGIN = Path(__file__).parent / "simulated_gpu" / "opdock_flawed.py"
SMALL, TINY = "-ub 4 -np 2 -c 128", "-ub 1 -np 1 -c 16"

pytestmark = pytest.mark.usefixtures("needs_cpu")
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def marked(tiny_llama):
    """Gives a model in which one matrix has the value that some faults need."""

    def write(name):
        weight = np.random.default_rng(1).normal(0, 0.2, (96, 64)).astype(np.float32)
        weight[50, 7] = 7.25
        return tiny_llama(tensors={name: weight})

    return write


@pytest.fixture
def conform(opdock, install, tiny_llama):
    install("flawed", PLUGIN.read_text("utf-8"))

    def run(flaws, *options, model=None, flags=SMALL):
        arguments = "--model", model or tiny_llama(), "--model-flags", flags, *options
        result = opdock("conform", "flawed", *arguments, FLAWS=flaws)
        assert "Traceback" not in result.stderr, result.stderr
        return result

    return run


@pytest.fixture
def diff(tiny_llama, monkeypatch, capsys):
    """Runs `diff` in this process, and gives each difference that it lists."""

    def run(flaws, model=None):
        monkeypatch.setenv("FLAWS", flaws)
        spec = importlib.util.spec_from_file_location("flawed", PLUGIN)
        spec.loader.exec_module(plugin := importlib.util.module_from_spec(spec))
        with plugin.Flawed() as device:
            right = agrees(device, model or tiny_llama(), "abc", kv_type="f16", quant=None)
        found = capsys.readouterr().out.split("flawed departs from the reference at ")[1:]
        assert right == (not found)
        return found

    return run


def failures(result):
    assert result.returncode == 1, result.stdout + result.stderr
    return result.stdout.split("\nFAIL ")[1:]


def steps_of(difference):
    return re.findall(r"\| (\w+)", difference)


def test_diff_lists_each_distinct_difference_once(diff):
    keys, *ropes, down = diff("nan,rope,down")
    assert re.search(r"blk.0.attn_k.weight.*\n.* is nan", keys)
    assert [each[:4] for each in ropes] == ["rope"] * 2  # The NaN does not hide that of the keys.
    assert down.startswith("matmul(f32[2, 96], f32[64, 96]), with weight blk.0.ffn_down.weight")
    assert "3 more like it; the batches have 1, 2 rows" in down
    assert "also with weight blk.1.ffn_down.weight" in down


def test_diff_goes_on_after_an_error_and_stops_at_a_lost_device(diff):
    error, down = diff("error,down")
    assert "no such kernel" in error
    assert "ffn_down" in down
    (lost,) = diff("lost,down")
    assert "blk.0.attn_k.weight" in lost
    assert "the steps after it were not checked" in lost


def test_diff_blames_a_step_and_not_its_fusion_group(diff, marked):
    (found,) = diff("value", marked("blk.1.ffn_up.weight"))
    assert found.startswith("matmul(f32[1, 64], f32[96, 64]), with weight blk.1.ffn_up.weight")


def test_diff_narrows_a_fusion_group(diff):
    (found,) = diff("fusion")
    assert found.startswith("2 steps fused")
    assert steps_of(found) == ["matmul", "glu"]
    assert "each of these steps is right on its own" in found


@pytest.mark.parametrize("flaws", ["barrier", "barrier,rounding"])
def test_diff_bisects_a_program(diff, flaws):
    (found,) = diff(flaws)
    assert found.startswith("3 steps as one program")
    assert steps_of(found) == ["attention", "matmul", "binary"]
    assert "blk.0.attn_output.weight" in found


def test_diff_finds_how_long_a_program_must_be(diff):
    assert re.match("2[1-4] steps as one program", diff("late")[0])


def test_other_bits_in_a_whole_program_are_no_difference(diff):
    assert not diff("rounding")


def test_diff_finds_a_weight_that_did_not_arrive(diff, marked):
    (found,) = diff("upload", marked("blk.1.ffn_up.weight"))
    assert "blk.1.ffn_up.weight" in found
    assert "is not the one that was written" in found


def test_conform_names_each_fault_and_writes_the_reports(conform, marked, tmp_path):
    """No sample has the second layer's weights, and no real batch has three tokens."""
    reports = "--json", "r.json", "--junit", "r.xml", "--html", "r.html"
    result = conform("three rows,value,fusion", *reports, model=marked("blk.1.ffn_up.weight"))
    found = failures(result)
    assert [x.partition("\n")[0].partition(" (")[0].rstrip(":") for x in found] == [
        "4 steps fused",
        "matmul(f32[3, 96], f32[64, 96]), with weight blk.0.ffn_down.weight",
        "2 steps fused",
        "matmul(f32[1, 64], f32[96, 64]), with weight blk.1.ffn_up.weight",
    ]
    assert "%] flawed: a decode" in result.stderr
    report = json.loads((tmp_path / "r.json").read_text())
    (device,) = report["devices"]
    assert (device["status"], device["complete"]) == ("failed", True)
    assert not wholeness.problems([("r.json", stored.load(tmp_path / "r.json"))])
    assert report["model"]["flags"] == SMALL.split()
    assert len(ElementTree.parse(tmp_path / "r.xml").findall(".//failure")) == 4
    assert "blk.1.ffn_up.weight" in (tmp_path / "r.html").read_text("utf-8")


def test_conform_goes_on_after_a_crash(conform):
    result = conform("crash,down", flags=TINY)
    assert {re.search(r"blk.0.(\w+)", x)[1]: "SIGABRT" in x for x in failures(result)} == {
        "attn_k": True,
        "ffn_down": False,
    }
    assert "also with weight blk.1.ffn_down.weight" in result.stdout


@slow
@pytest.mark.parametrize(
    ("flaw", "where", "what"),
    [
        ("hang", "blk.0.attn_k.weight", "it hung: no answer in 2 s"),
        ("lost", "blk.0.attn_k.weight", "it fell off the bus"),
        ("late crash", "blk.1.attn_k.weight", "SIGABRT"),
        ("program crash", "steps as one program", "SIGABRT"),
        ("planning", "planning the model", "SIGABRT"),
    ],
)
def test_conform_says_where_the_device_was_lost(conform, flaw, where, what):
    result = conform(flaw, "--timeout", 2)
    (found,) = failures(result)
    assert where in found
    assert what in found
    assert ("a partial run" in result.stdout) == (flaw == "planning")


@slow
@pytest.mark.parametrize("flaw", ["long", "several"])
def test_conform_covers_a_servers_batches(conform, flaw):
    assert all(x.startswith("attention") for x in failures(conform(flaw, flags="-ub 4 -np 2")))


@slow
def test_conform_gives_samples_the_real_weights(conform, marked):
    (found,) = failures(conform("value", "-x", model=marked("blk.0.ffn_gate.weight")))
    assert found.startswith("matmul(f32[4, 64], f32[96, 64]), with weight blk.0.ffn_gate.weight\n")


@slow
def test_conform_covers_a_draft_model(conform, marked):
    (found,) = failures(conform("value", flags=f"{SMALL} -md {marked('blk.1.ffn_up.weight')}"))
    assert "of the draft model" in found


@slow
def test_conform_covers_a_vision_tower(conform, write_gguf, byte_level_metadata):
    model, tower = seeing_model(write_gguf, byte_level_metadata, "qwen35")
    (found, *_) = failures(conform("tower", model=model, flags=f"{SMALL} --mmproj {tower}"))
    assert "with weight v.blk.0." in found
    assert conform("", model=model, flags=f"{SMALL} --mmproj {tower}").returncode == 0


@slow
def test_conform_keeps_what_it_found_before_ctrl_c(conform, tmp_path):
    assert "ffn_down" in failures(conform("down,ctrl-c", "--json", "r.json"))[0]
    assert not json.loads((tmp_path / "r.json").read_text())["devices"][0]["complete"]
    assert conform("ctrl-c").returncode == 130


@slow
def test_a_process_that_is_killed_is_no_failure(conform):
    result = conform("killed")
    assert result.returncode == 2
    assert "killed from outside" in result.stderr


def test_conform_passes_a_right_device(opdock, tiny_llama):
    flags = f"{TINY} --quant q8_0 --kv-type f32"
    result = opdock("conform", "cpu", "--model", tiny_llama(), "--model-flags", flags)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "cpu passed. " in result.stdout


def test_conform_shows_an_accelerators_level_and_numerics(opdock, demo, tiny_llama, tmp_path):
    demo("""
import dataclasses
from opdock.backend import Precision
plain = NumpyDevice.info.fget
NumpyDevice.info = property(lambda self: dataclasses.replace(plain(self), accelerator=True))
NumpyDevice.supports = lambda self, step: (
    Supported(precision=Precision("bf16")) if step.op.name == "matmul" else Declined("no")
)
""")
    options = "--model", tiny_llama(), "--model-flags", TINY, "--json", "r.json"
    result = opdock("conform", "demo", *options)
    assert "demo passed at the accelerator level. " in result.stdout, result.stderr
    assert "\n  matmul: bf16\n" in result.stdout
    (device,) = json.loads((tmp_path / "r.json").read_text())["devices"]
    assert device["numerics"] == {"matmul": ["bf16"]}


@slow
@pytest.mark.parametrize("flags", ["", "--quant q4_0 --kv-type q8_0"])
def test_conform_passes_cpu_on_a_real_model(opdock, smollm, flags):
    result = opdock("conform", "cpu", "--model", smollm, "--model-flags", flags)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--model", "m", "--profile", "standard"], "--profile is for the suite"),
        (["--model", "m", "--op", "matmul"], "--op is for the suite"),
        (["--model", "m", "--self-test"], "--self-test is for the suite"),
        (["--model", "m", "--json", "m"], "it is the model"),
        (["--model", "m", "--model-flags", "'"], "no closing quotation"),
        (["--model-flags", "-c 8"], "name a model"),
    ],
)
def test_conform_refuses_flags_that_make_no_sense(words, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = cli.application().commands["conform"]
    with pytest.raises(InputError, match=cause):
        command.invoke(command.make_context("conform", ["cpu", *words]))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [("--temp 0", "No such option"), ("-c x", "--ctx-size"), ("-dev cpu", "cannot have --device")],
)
def test_bad_model_flags_are_named(tiny_llama, flags, cause):
    with open_device("cpu") as device, pytest.raises(InputError, match=cause):
        open_for_conform(str(tiny_llama()), flags.split(), device).__enter__()


def test_conform_refuses_a_missing_model(refused):
    assert "no such file" in refused("conform", "cpu", "--model", "absent.gguf")
