import struct
import subprocess
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from opdock import InputError, dtypes
from opdock_llm.files import read_gguf

RNG = np.random.default_rng(0)
TENSORS = {f"t{n}": RNG.standard_normal((n + 2, 5), np.float32) for n in range(5)}
METADATA = {"count": 7, "rate": 0.5, "on": True, "text": "naïve", "words": ["a", "", "中"]}


def values(weight, *rows):
    return weight.dtype.decode(weight.read(*rows))


def assert_has_all_tensors(file):
    assert file.metadata["general.architecture"] == "llama"
    assert list(file.weights) == list(TENSORS)
    for name, tensor in TENSORS.items():
        np.testing.assert_array_equal(values(file.weights[name]), tensor)


def string(text):
    return struct.pack("<Q", len(text)) + text.encode()


def key(name, kind, payload):
    return string(name) + struct.pack("<I", kind) + payload


def entry(name="t", extents=(8,), kind=0, offset=0):
    return string(name) + struct.pack(f"<I{len(extents)}QIQ", len(extents), *extents, kind, offset)


def raw(keys=(), tensors=(), version=3):
    """A file that no writer would agree to write."""
    counts = struct.pack("<IQQ", version, len(tensors), len(keys))
    return b"".join([b"GGUF", counts, *keys, *tensors, bytes(256)])


@pytest.mark.parametrize("order", gguf.GGUFEndian)
@pytest.mark.parametrize("alignment", [None, 4, 8, 256])
def test_reads_what_was_written(write_gguf, alignment, order):
    metadata = METADATA | {"heads": [0, 0, 8, 0], "nested": [[1, 2], ["x"]]}
    file = read_gguf(write_gguf(metadata, TENSORS, alignment=alignment, endianess=order))
    assert {name: file.metadata[name] for name in metadata} == metadata
    assert_has_all_tensors(file)


def test_an_alignment_that_is_no_power_of_two_and_tensors_out_of_order(tmp_path):
    keys = [key("general.alignment", 4, struct.pack("<I", 24))]
    header = raw(keys, [entry("b", (2,), offset=48), entry("a", (6,))])[:-256]
    data = bytes(-len(header) % 24) + np.arange(14, dtype="<f4").tobytes()
    (tmp_path / "odd.gguf").write_bytes(header + data)
    weights = read_gguf(tmp_path / "odd.gguf").weights
    assert [values(weights[name]).tolist() for name in "ab"] == [[0, 1, 2, 3, 4, 5], [12, 13]]


def test_a_string_that_is_not_utf8_is_never_misread(tmp_path):
    path, latin = tmp_path / "model.gguf", struct.pack("<Q", 4) + "café".encode("latin-1")
    path.write_bytes(raw([key("general.name", 8, latin)]))
    assert read_gguf(path).metadata == {"general.name": b"caf\xe9"}
    path.write_bytes(raw([latin + struct.pack("<II", 4, 1)]))
    with pytest.raises(InputError, match=r"the name b'caf\\xe9' is not UTF-8"):
        read_gguf(path)


def test_empty_values_and_tensors(tmp_path):
    keys = [key("list", 9, struct.pack("<IQ", 8, 0)), key("text", 8, string(""))]
    (tmp_path / "empty.gguf").write_bytes(raw(keys, [entry("none", (4, 0)), entry("scalar", ())]))
    file = read_gguf(tmp_path / "empty.gguf")
    assert file.metadata == {"list": [], "text": ""}
    assert [values(weight).shape for weight in file.weights.values()] == [(0, 4), (1,)]


def test_every_scalar_type_in_version_2(tmp_path):
    scalars = {0: ("B", 255), 1: ("b", -1), 2: ("H", 65535), 3: ("h", -2), 4: ("I", 2**32 - 1)}
    scalars |= {5: ("i", -3), 6: ("f", 1.5), 10: ("Q", 2**64 - 1), 11: ("q", -4), 12: ("d", 0.1)}
    keys = [key(code, kind, struct.pack("<" + code, x)) for kind, (code, x) in scalars.items()]
    (tmp_path / "old.gguf").write_bytes(raw(keys, version=2))
    assert read_gguf(tmp_path / "old.gguf").metadata == dict(scalars.values())


def test_each_tensor_has_its_own_type_and_reads_by_rows(write_gguf):
    x = RNG.standard_normal((4, 3, 64), np.float32)
    kinds = gguf.GGMLQuantizationType
    q4 = gguf.quantize(x, kinds.Q4_0)
    tensors = {
        "f16": x.astype(np.float16),
        "bf16": (gguf.quantize(x, kinds.BF16), kinds.BF16),
        "q4_0": (q4, kinds.Q4_0),
        "vector": x[0, 0],
    }
    weights = read_gguf(write_gguf(tensors=tensors)).weights
    expected = {
        dtypes.f16: x.astype(np.float16),
        dtypes.bf16: x.astype(ml_dtypes.bfloat16),
        dtypes.q4_0: gguf.dequantize(q4, kinds.Q4_0),
    }
    for dtype, array in expected.items():
        assert (weights[dtype.name].dtype, weights[dtype.name].shape) == (dtype, x.shape)
        np.testing.assert_array_equal(values(weights[dtype.name], 1, 3), array[1:3])
    np.testing.assert_array_equal(values(weights["vector"], 5, 9), x[0, 0, 5:9])


def test_a_vocabulary_alone_needs_no_padding(write_gguf):
    path = write_gguf(METADATA)
    path.write_bytes(path.read_bytes().rstrip(b"\0"))
    file = read_gguf(path)
    assert (file.metadata["words"], file.weights) == (METADATA["words"], {})


BAD_FILES = {
    "is empty": b"",
    "web page": b"\n<!DOCTYPE html><html>Sign in</html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n",
    "not a GGUF file": b"PK\x03\x04" + bytes(40),
    "GGML format": b"tjgg" + bytes(40),
    "not 5; it is too new": b"GGUF" + struct.pack(">IQQ", 5, 0, 0),
    "not 1; convert": raw(version=1),
    "not 4; it is too new": raw(version=4),
    "cut short": b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0),
    "damaged": raw([key("a", 9, struct.pack("<IQ", 8, 2**40))]),
    "interrupted": raw(tensors=[entry(extents=(2**20, 2**20))]),
    "unknown value type 13": raw([key("a", 13, b"")]),
    "nest too deeply": raw([key("a", 9, struct.pack("<IQ", 9, 1) * 2000)]),
    "duplicate key 'a'": raw([key("a", 0, b"\1")] * 2),
    "duplicate tensor 't'": raw(tensors=[entry(), entry(offset=32)]),
    "unknown type 999": raw(tensors=[entry(kind=999)]),
    "type Q8_K, which opdock lacks": raw(tensors=[entry(extents=(256,), kind=15)]),
    "type 31, which GGUF has dropped": raw(tensors=[entry(kind=31)]),
    "neither 0 nor 1": raw([key("a", 9, struct.pack("<IQ3B", 7, 3, 1, 2, 0))]),
    "5 axes": raw(tensors=[entry(extents=(1,) * 5)]),
    "q8_0 cannot have the shape": raw(tensors=[entry(kind=8)]),
    "f32 cannot have the shape": raw(tensors=[entry(extents=(0, 2**63))]),
    "breaks the alignment": raw(tensors=[entry(offset=4)]),
    "overlaps": raw(tensors=[entry("a"), entry("b")]),
    "alignment, 0,": raw([key("general.alignment", 0, b"\0")]),
    "alignment, 12,": raw([key("general.alignment", 0, b"\x0c")]),
    "split.count is 'x'": raw([key("split.count", 8, string("x"))]),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, cause):
    (tmp_path / "bad.gguf").write_bytes(BAD_FILES[cause])
    with pytest.raises(InputError, match=rf"bad\.gguf: .*{cause}"):
        read_gguf(tmp_path / "bad.gguf")


@pytest.mark.parametrize("count", [2**24, 2**32, 2**64 - 1])
def test_a_false_count_is_refused_before_anything_is_allocated(tmp_path, count):
    files = [b"GGUF" + struct.pack("<IQQ", 3, *counts) for counts in ((count, 0), (0, count))]
    files += [raw([key("a", 9, struct.pack("<IQ", kind, count))]) for kind in (0, 8, 9, 12)]
    files += [raw([struct.pack("<Q", count)]), raw([key("a", 8, struct.pack("<Q", count))])]
    files += [raw(tensors=[struct.pack("<Q", count)])]
    for data in files:
        (tmp_path / "bad.gguf").write_bytes(data + bytes(1 << 20))
        tracemalloc.start()
        try:
            with pytest.raises(InputError, match="cut short"):
                read_gguf(tmp_path / "bad.gguf")
            assert tracemalloc.get_traced_memory()[1] < 1 << 19
        finally:
            tracemalloc.stop()


def test_what_is_no_file(tmp_path):
    with pytest.raises(InputError, match=r"absent\.gguf: no such file"):
        read_gguf(tmp_path / "absent.gguf")
    with pytest.raises(InputError, match="is a directory"):
        read_gguf(tmp_path)


def test_every_truncation_is_refused(write_gguf):
    path = write_gguf(METADATA, {"t": np.ones(8, np.float32)})
    data = path.read_bytes()
    for size in range(1, len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(InputError, match="cut short"):
            read_gguf(path)


def test_a_file_that_shrinks_after_opening(write_gguf):
    path = write_gguf(tensors=TENSORS)
    file = read_gguf(path)
    path.write_bytes(path.read_bytes()[:-64])
    with pytest.raises(InputError, match="has changed"):
        file.weights["t4"].read()


def test_weights_outlive_a_change_of_directory(write_gguf, monkeypatch, tmp_path):
    monkeypatch.chdir(write_gguf(tensors=TENSORS).parent)
    file = read_gguf("model.gguf")
    monkeypatch.chdir(tmp_path)
    assert_has_all_tensors(file)


@pytest.fixture(params=[False, True], ids=["tensors first", "metadata first"])
def shards(write_gguf, request):
    first = write_gguf(METADATA, TENSORS, split_max_tensors=2, small_first_shard=request.param)
    return sorted(first.parent.iterdir())


def test_any_shard_opens_the_whole_model(shards):
    for shard in shards:
        assert_has_all_tensors(read_gguf(shard))


def test_shards_joined_with_cat(shards, tmp_path):
    (tmp_path / "all.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    assert_has_all_tensors(read_gguf(tmp_path / "all.gguf"))


def test_a_merged_file_that_is_still_marked_as_split(write_gguf):
    stale = {"split.no": 0, "split.count": 3, "split.tensors.count": len(TENSORS)}
    assert_has_all_tensors(read_gguf(write_gguf(stale, TENSORS)))


def test_a_missing_shard_matters_only_for_weights(shards):
    shards[2].unlink()
    with pytest.raises(InputError, match=rf"{shards[2].name}: shard 3 of \d is missing"):
        read_gguf(shards[0])
    assert read_gguf(shards[1], weights=False).metadata["count"] == 7


def test_renamed_shards(shards):
    shards[2].replace(shards[1])
    with pytest.raises(InputError, match="really shard 3"):
        read_gguf(shards[0])
    with pytest.raises(InputError, match="only one shard of"):
        read_gguf(shards[0].rename(shards[0].with_name("model.gguf")))


def test_what_llama_cpp_splits_and_merges(write_gguf, tmp_path, llama_cpp_tool):
    tool = llama_cpp_tool("llama-gguf-split")
    whole = write_gguf(METADATA, TENSORS)
    subprocess.run([tool, "--split-max-tensors", "2", whole, tmp_path / "model"], check=True)
    shards = sorted(tmp_path.iterdir())
    assert len(shards) == 3
    subprocess.run([tool, "--merge", shards[0], tmp_path / "merged.gguf"], check=True)
    (tmp_path / "joined.gguf").write_bytes(b"".join(shard.read_bytes() for shard in shards))
    for path in tmp_path.iterdir():
        assert_has_all_tensors(read_gguf(path))


def reads_whole(weight):
    try:
        return weight.read().size == weight.nbytes
    except InputError as error:  # Only reading a tensor can show what is wrong with its values.
        return "do not fit in 32 bits" in str(error) or "a NaN or an infinity" in str(error)


@pytest.mark.parametrize("order", gguf.GGUFEndian)
def test_damage_gives_a_readable_model_or_an_input_error(write_gguf, order):
    split = {"split.no": 0, "split.count": 2, "split.tensors.count": len(TENSORS)}
    metadata = METADATA | split | {"nested": [[1], [2]]}
    path = write_gguf(metadata, TENSORS, alignment=16, endianess=order)
    intact = path.read_bytes()
    position = st.integers(0, len(intact))
    patch = st.sampled_from([b"\0", b"\1", b"\2", b"\x08", b"\x09", b"\xff" * 8])
    patches = st.lists(st.tuples(position, patch | st.binary(max_size=8)), max_size=4)

    @seed(0)
    @settings(max_examples=1000, deadline=None, database=None)
    @given(patches, st.none() | position)
    def check(patches, size):
        data = bytearray(intact)
        for at, patch in patches:
            data[at : at + len(patch)] = patch
        path.write_bytes(data[:size])
        try:
            file = read_gguf(path)
        except InputError:
            return
        assert all(weight.nbytes <= 4 * len(data) for weight in file.weights.values())
        assert all(map(reads_whole, file.weights.values()))

    check()


def test_agrees_with_the_gguf_package_on_outside_files(shared):
    for path in shared.glob("models/*/model.gguf"):
        ours, theirs = read_gguf(path), gguf.GGUFReader(path)
        fields = {name: f.contents() for name, f in theirs.fields.items() if name[:5] != "GGUF."}
        assert ours.metadata == fields
        assert len(ours.weights) == len(theirs.tensors)
        for tensor in theirs.tensors:
            np.testing.assert_array_equal(values(ours.weights[tensor.name]), tensor.data)
