"""The server's API keys, from flags, variables and files."""

import os

import pytest

from opdock import InputError
from opdock_llm.commands.key_flags import KeyFlags

from .serving.running import in_process

KEYS = "# The team's keys\n\none\n  twö,2 \n  # three\n"


def keys_in(path):
    return KeyFlags(api_key_file=[str(path)]).read()


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_file_is_read_as_people_save_it(tmp_path, encoding, line_end):
    (tmp_path / "keys").write_text(KEYS, encoding, newline=line_end)
    assert keys_in(tmp_path / "keys") == ["one", "twö,2"]


def test_a_comment_stays_one_when_files_are_joined(tmp_path):
    (tmp_path / "keys").write_bytes(2 * "# keys\none\n".encode("utf-8-sig"))
    assert keys_in(tmp_path / "keys") == ["one", "one"]


@pytest.mark.skipif(os.name != "posix", reason="it needs /dev/fd")
def test_a_key_file_may_be_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, KEYS.encode("utf-16"))
    os.close(writer)
    assert keys_in(f"/dev/fd/{reader}") == ["one", "twö,2"]
    os.close(reader)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "no such file"),
        (b"", "no API key"),
        (b"# hunter2\n \n", "no API key"),
        ("hunter2é\n".encode("cp1252"), "UTF-8"),
        (b"first\n" + "hunter2\n".encode("utf-16-le"), "line 2 has an unprintable"),
        (b"<!DOCTYPE html>\nhunter2", "web page"),
    ],
)
def test_a_file_that_gives_no_sure_key_is_refused(tmp_path, data, message):
    if data is not None:
        (tmp_path / "keys").write_bytes(data)
    with pytest.raises(InputError, match=f"keys: .*{message}") as caught:
        keys_in(tmp_path / "keys")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("variable", ["LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
def test_an_empty_variable_is_skipped_unless_it_would_leave_the_server_open(monkeypatch, variable):
    monkeypatch.setenv(variable, "")
    assert KeyFlags(api_key=["k"]).read() == ["k"]
    with pytest.raises(InputError, match=f"{variable} is empty"):
        KeyFlags().read()


@pytest.mark.parametrize("flag", ["api_key", "api_key_file"])
def test_an_empty_flag_is_refused(flag):
    with pytest.raises(InputError, match="empty"):
        KeyFlags(**{flag: [""]}).read()


@pytest.mark.usefixtures("needs_cpu")
def test_the_keys_of_flags_variables_and_files_all_work(tiny_llama, tmp_path, monkeypatch):
    (tmp_path / "a").write_text("key-a\n# key-e\n")
    (tmp_path / "b").write_text("key-b")
    monkeypatch.setenv("LLAMA_ARG_API_KEY_FILE", str(tmp_path / "a"))
    monkeypatch.setenv("LLAMA_API_KEY", "key-c c")
    flags = "--api-key-file", tmp_path / "b", "--api-key", "key-d", "--device", "cpu"
    with in_process(tiny_llama(), "--no-warmup", *flags) as server:
        keys = "key-a", "key-b", "key-c c", "key-d", "# key-e", "key-c", ""
        statuses = [server.call("/models", headers={"X-Api-Key": key})[0] for key in keys]
        assert statuses == [200, 200, 200, 200, 401, 401, 401]
        assert "key-" not in server.log
