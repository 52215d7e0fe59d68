"""Images in chats, through the server."""

import base64
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from opdock_llm.model.pictures import Picture
from opdock_llm.server import gate, images

from .seeing.models import picture, saved, seeing_model, sizes
from .seeing.prompts import blank_png, turned
from .serving.running import PATIENCE, answer_of, eventually, in_process, in_thread

pytestmark = pytest.mark.usefixtures("needs_cpu")

CHAT = "/v1/chat/completions"


@pytest.fixture(scope="module")
def files(write_gguf, byte_level_metadata):
    return seeing_model(write_gguf, byte_level_metadata, "qwen35")


@pytest.fixture(scope="module")
def server(files):
    with in_thread(files[0], mmproj=files[1], **sizes("qwen35")) as peer:
        yield peer


def url_of(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def asking(*parts, role="user"):
    """A part is text, a file's bytes, or given whole."""

    def part(item):
        if isinstance(item, bytes):
            return {"type": "image_url", "image_url": {"url": url_of(item), "detail": "auto"}}
        return {"type": "text", "text": item} if isinstance(item, str) else item

    return [{"role": role, "content": [*map(part, parts)]}]


def answer(peer, messages, **fields):
    """The reply with its logprobs, and how many of the prompt's tokens were cached."""
    reply = peer.chat(messages, max_tokens=4, logprobs=True, ignore_eos=True, **fields)
    return reply["choices"][0], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_chat_sees_what_the_model_sees(server, kind):
    file = turned(picture(0, 48, 32), 6, kind)
    expected = "".join(server.model.generate("hi", images=[file], max_tokens=8, temperature=0))
    with server.client() as client:
        ask = {"model": "tiny", "messages": asking(file, "hi"), "max_tokens": 8, "temperature": 0}
        whole = client.chat.completions.create(**ask, n=2)
        chunks = list(client.chat.completions.create(**ask, stream=True))
    assert [choice.message.content for choice in whole.choices] == [expected] * 2
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    plain = server.chat(asking("hi"), max_tokens=1)["usage"]["prompt_tokens"]
    assert whole.usage.prompt_tokens == plain + 6 * 4 + 2


def test_a_data_url_may_be_spelled_as_clients_do(server):
    expected, _ = answer(server, asking(file := saved(picture(1, 47, 31))))
    wrapped, safe = base64.encodebytes(file).decode(), base64.urlsafe_b64encode(file).decode()
    for url in f"DATA:;BASE64,{wrapped}", f"data:image/jpeg;name=a;base64,{safe.rstrip('=')}":
        assert answer(server, asking({"type": "image_url", "image_url": url}))[0] == expected
    assert answer(server, asking(saved(picture(2, 47, 31))))[0] != expected


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (asking(saved(picture(0))[:200]), r"messages[0].content[0] is broken"),
        (asking("a", b"<svg/>"), "messages[0].content[1] is not a PNG, JPEG or WebP"),
        (asking(b""), "is not a PNG"),
        (asking(blank_png(30_000, 30_000)), "30,000 x 30,000 pixels"),
        (asking(*[blank_png(8000, 8000)] * 5), "pixels in all"),
        (asking(*[blank_png(96, 96)] * 2000), "exceed the context"),
        (asking({"type": "image_url", "image_url": "data:image/png;base64,é!"}), "not base64"),
        (asking({"type": "image_url", "image_url": {}}), "image_url"),
        (asking({"type": "image_url"}), "needs image_url"),
        (asking(saved(picture(0)), role="system"), "content[0]: images come from a user"),
    ],
)
def test_a_bad_image_is_a_400(server, messages, cause):
    status, reply = server.call(CHAT, {"messages": messages, "stream": True})
    assert status == 400
    assert cause in reply["error"]["message"]


def test_no_url_is_fetched_and_no_path_is_read(server, tmp_path):
    picture(0).save(path := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as bait:
        urls = [f"http://127.0.0.1:{bait.getsockname()[1]}/a.png", path.as_uri(), str(path)]
        parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
        for part in *parts, {"type": "image", "image": str(path)}:
            assert server.call(CHAT, {"messages": asking(part)})[0] == 400
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_every_api_shows_the_model_the_same_image(server, monkeypatch):
    def blocks(image):
        return [{"role": "user", "content": [image, {"type": "text", "text": "hi"}]}]

    monkeypatch.setattr(gate, "MAX_BODY", 5000)  # Only its image makes each body longer.
    url = url_of(file := saved(picture(7, 64, 64)))
    data, fields = url.partition(",")[2], {"max_tokens": 1, "cache_salt": "same"}
    prompt_tokens = server.chat(asking(file, "hi"), **fields)["usage"]["prompt_tokens"]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    message = server.ok("/v1/messages", fields | {"messages": blocks(image)})
    parts = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "hi"}]
    response = server.ok("/v1/responses", fields | {"input": [{"role": "user", "content": parts}]})
    counted = server.ok("/v1/messages/count_tokens", {"messages": blocks(image)})["input_tokens"]
    monkeypatch.undo()
    text = server.ok("/apply-template", {"messages": asking(file, "hi")})["prompt"]
    prompt = {"prompt_string": text, "multimodal_data": [data]}
    native = server.ok("/completion", fields | {"prompt": prompt})
    assert counted == prompt_tokens
    assert message["usage"]["cache_read_input_tokens"] == prompt_tokens - 1
    assert response["usage"]["input_tokens_details"]["cached_tokens"] == prompt_tokens - 1
    assert native["tokens_cached"] == prompt_tokens - 1

    result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
    call = {"type": "tool_use", "id": "1", "name": "look", "input": {}}
    loop = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    assert server.prompt_of("/v1/messages", {"messages": asking("hi") + loop}).count("<image>") == 1


def test_a_model_with_no_tower_refuses_images(files):
    with in_thread(files[0]) as blind:
        status, reply = blind.call(CHAT, {"messages": asking(saved(picture(0)))})
    assert status == 400
    assert "--mmproj" in reply["error"]["message"]


def test_only_images_may_make_a_body_long(server, monkeypatch):
    monkeypatch.setattr(gate, "MAX_BODY", 5000)
    messages = asking(saved(picture(0, 64, 64)))
    assert len(json.dumps(messages)) > 5000
    server.chat(messages, max_tokens=1)
    assert server.call(CHAT, {"messages": messages, "unread": [0] * 2000})[0] == 413


def test_slow_images_hold_up_no_text(server, monkeypatch):
    over, resized = threading.Event(), Picture.resized_for
    monkeypatch.setattr(Picture, "resized_for", lambda *x: over.wait(PATIENCE) and resized(*x))
    body = {"messages": asking(saved(picture(0, 8, 8))), "max_tokens": 1}
    waiting = [server.send(CHAT, body) for _ in range(40)]  # More than the event loop's threads.
    eventually(lambda: server.service._in_flight == len(waiting))
    server.chat(max_tokens=1)
    over.set()
    assert {answer_of(each)[0] for each in waiting} == {200}


def test_the_images_in_hand_are_bounded_by_their_resized_bytes(server, monkeypatch):
    over, resized = threading.Event(), Picture.resized_for
    monkeypatch.setattr(Picture, "resized_for", lambda *x: over.wait(PATIENCE) and resized(*x))
    monkeypatch.setattr(images, "MAX_RESIZED", 2 * 16 * 16 * 3 - 1)
    body, memory = (
        {"messages": asking(saved(picture(0, 1, 1))), "max_tokens": 1},
        server.service.image_memory,
    )
    first = server.send(CHAT, body)
    eventually(lambda: memory._held)
    assert server.call(CHAT, body)[0] == 429
    server.chat(max_tokens=1)
    over.set()
    assert answer_of(first)[0] == 200
    eventually(lambda: not memory._held)
    assert server.call(CHAT, {"messages": asking(blank_png(1, 1))})[0] == 400
    eventually(lambda: not memory._held)


@pytest.mark.parametrize("more", ["", "--ctx-checkpoints 0", "--no-cache-prompt"])
def test_g3_six_clients_chat_about_images_with_llama_server_s_flags(files, more):
    flags = f"""--ctx-size 196608 --parallel 6 --tensor-split 24,12 --cache-type-k q4_0
        --cache-type-v q4_0 --batch-size 2048 --ubatch-size 512 -fa 1 {more}
        --device cpu+lazy,cpu+lazy -t 1 --image-min-tokens 4"""
    system = asking(
        "You look at pictures, and say in a few words what each of them shows.", role="system"
    )

    def client(number):
        chat, turns = system, []
        for seed in number % 2, 2 + number:
            chat = chat + asking(saved(picture(seed, 72, 64)), f"Client {number} asks.")
            turns.append((chat, *answer(peer, chat, logit_bias={"97": 100})))
            chat = [*chat, {"role": "assistant", "content": turns[-1][1]["message"]["content"]}]
        return turns

    with in_process("--model", files[0], "--mmproj", files[1], *flags.split()) as peer:
        with ThreadPoolExecutor(6) as clients:
            turns = [turn for each in clients.map(client, range(6)) for turn in each]
        for chat, reply, _ in turns:
            assert (reply, 0) == answer(peer, chat, logit_bias={"97": 100}, cache_prompt=False)
        assert peer.metrics()["failed_steps_total"] == 0
    assert all((cached > 72) == ("no-cache" not in more) for *_, cached in turns[1::2])
