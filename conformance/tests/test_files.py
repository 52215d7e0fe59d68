"""Saved cases and waivers."""

import json

import pytest

from opdock import InputError, open_device
from opdock_conformance.layers import SUBJECTS
from opdock_conformance.saved import Saved, load, save
from opdock_conformance.search import draws
from opdock_conformance.shrinking import shrink
from opdock_conformance.waivers import load_waivers

BY_NAME = {str(subject): subject for subject in SUBJECTS}


def drawn(subject, seed=0, count=4):
    return [each.case() for each in draws(BY_NAME[subject], "quick", seed)[:count]]


def test_a_seed_repeats_its_cases():
    first, again, other = (list(map(str, drawn("ops/softmax", seed))) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize("subject", ["ops/attention bf16", "claims/repeats glu", "graphs/chains"])
def test_a_shrink_starts_from_the_case_that_was_run(subject):
    for draw in draws(BY_NAME[subject], "quick", 0)[:4]:
        visited = []
        shrink(draw.make, draw.key, visited.append)
        assert str(visited[0]) == str(draw.case())


@pytest.mark.parametrize(
    "subject",
    [
        *("ops/binary add f32", "ops/attention bf16", "ops/gated_delta grouped", "ops/top_k"),
        *("graphs/two devices", "protocol/dialogue", "protocol/rebuilt rope", "protocol/leaks"),
        *("limits/far copy", "limits/out of memory", "claims/unknown op", "claims/matmul q4_k"),
        *("claims/repeats glu", "claims/batch invariance matmul", "models/experts"),
        *("graphs/long programs", "protocol/handles", "ops/matmul f16", "ops/scatter_rows q8_0"),
    ],
)
def test_a_case_is_saved_whole(subject, tmp_path):
    for case in drawn(subject):
        path = save(Saved("d", subject, "m", case), tmp_path)
        loaded = load(path)
        assert (str(loaded.case), save(loaded, tmp_path)) == (str(case), path)
    with open_device("reference") as device:
        assert loaded.case.attempt(device) == case.attempt(device)


def test_a_case_opens_as_an_editor_saves_it(tmp_path):
    path = save(Saved("d", "s", "m", case := drawn("ops/softmax")[-1]), tmp_path)
    text = path.read_text().replace("\n", "\r\n")
    for encoding in "utf-8-sig", "utf-16":
        path.write_bytes(text.encode(encoding))
        assert str(load(path).case) == str(case)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:-9], "cannot use the case"),
        (lambda text: "[]", "no .format"),
        (lambda text: text.replace('"Call"', '"Popen"'), "'Popen' is missing or unknown"),
        (lambda text: text.replace('"offset": 0', '"offset": 999'), "cannot use the case"),
    ],
)
def test_a_damaged_case_is_refused(tmp_path, damage, cause):
    path = save(Saved("d", "s", "m", drawn("ops/softmax")[0]), tmp_path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(InputError, match=cause):
        load(path)


def test_a_case_that_no_device_could_pass_blames_none(refused, tmp_path):
    path = save(Saved("reference", "s", "m", drawn("ops/rms_norm")[0]), tmp_path)
    document = json.loads(path.read_text())
    document["case"]["attrs"]["items"] = []
    path.write_text(json.dumps(document))
    assert "is damaged" in refused("replay", path)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "state its version"),
        ("version = 1\n[[waiver]", "line 2"),
        ("version = 1\n[[waivers]]", r"only \[\[waiver"),
        ("version = 1\n[[waiver]]\nsubject = '*'", "a reason"),
        ("version = 1\n[[waiver]]\nsubject = '*'\nreason = ' '", "not empty"),
        ("version = 2\nwaiver = [{subject='*', reason='r', overflow_above='1'}]", "a number"),
        ("version = 1\n[[waiver]]\nsubject = 'matmul'\nreason = 'r'", "no subject matches"),
    ],
)
def test_bad_waivers_are_refused(tmp_path, text, cause):
    (tmp_path / "w.toml").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_waivers(tmp_path / "w.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_waivers_open_in_any_encoding_of_unicode(tmp_path, encoding):
    text = 'version = 1\r\nwaiver = [{subject = "*", reason = "défaut"}]'
    (tmp_path / "w.toml").write_bytes(text.encode(encoding))
    assert load_waivers(tmp_path / "w.toml")[0].reason == "défaut"


@pytest.mark.parametrize("read", [load, load_waivers])
def test_another_encoding_is_refused_with_those_that_would_do(tmp_path, read):
    (tmp_path / "file").write_bytes("# défaut".encode("cp1252"))
    with pytest.raises(InputError, match="not UTF-8, UTF-16 or UTF-32"):
        read(tmp_path / "file")
