"""A real server process, as the official client, Schemathesis and an operator meet it."""

import json
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from .serving.models import random_model
from .serving.running import HELLO, answer_of, eventually, in_process
from .serving.templates import QWEN3

pytestmark = pytest.mark.usefixtures("needs_cpu")

KEY = "sesame"


class Booking(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    nights: int = pydantic.Field(ge=1, le=9)
    note: str = pydantic.Field(max_length=5)


@pytest.fixture(scope="module")
def path(write_gguf, byte_level_metadata):
    return random_model(write_gguf, byte_level_metadata, "qwen3", QWEN3)


@pytest.fixture(scope="module")
def server(path):
    with in_process(path, "-a", "one,two", "-c", 768, "--device", "cpu", "-t", 1, key=KEY) as peer:
        yield peer


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def test_a_stream_equals_the_whole_answer(client):
    request = {"model": "two", "messages": HELLO, "seed": 7, "n": 2, "max_completion_tokens": 20}
    request |= {"logprobs": True, "top_logprobs": 2, "extra_body": {"ignore_eos": True}}
    whole = client.chat.completions.create(**request)
    usage = {"stream_options": {"include_usage": True}}
    chunks = list(client.chat.completions.create(**request, **usage, stream=True))
    assert {(chunk.id, chunk.model) for chunk in chunks} == {(chunks[0].id, "two")}
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[-1].usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1
    assert not any(chunk.usage for chunk in chunks[:-1])
    assert whole.choices[0].message.content != whole.choices[1].message.content
    for choice in whole.choices:
        own = [x for chunk in chunks for x in chunk.choices if x.index == choice.index]
        assert [x.delta.role for x in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [x.finish_reason for x in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(x.delta.content or "" for x in own) == choice.message.content
        scored = [entry for x in own if x.logprobs for entry in x.logprobs.content]
        assert (scored, len(scored)) == (choice.logprobs.content, 20)


def test_structured_output(client):
    request = {"model": "one", "messages": HELLO, "response_format": Booking, "seed": 1}
    parsed = client.chat.completions.parse(**request).choices[0].message.parsed
    with client.chat.completions.stream(**request) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == parsed
    assert isinstance(parsed, Booking)


def test_a_tool_is_called_and_its_result_goes_back(client):
    request = {"model": "one", "tools": [openai.pydantic_function_tool(Booking)], "seed": 1}
    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with client.chat.completions.stream(messages=HELLO, **request, **forced) as stream:
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Booking)
    history = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    answer = client.chat.completions.create(messages=history, max_tokens=2, **request)
    assert answer.usage.prompt_tokens_details.cached_tokens > 200


@pytest.mark.filterwarnings("ignore:deprecated")  # So the client says of completions.
def test_completions_and_models(client):
    request = {"model": "any", "prompt": ["a", "bc"], "max_tokens": 5, "temperature": 0}
    whole, texts = client.completions.create(**request, echo=True), ["", ""]
    for chunk in client.completions.create(**request, echo=True, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert (texts[1][:2], whole.model, whole.usage.prompt_tokens) == ("bc", "one", 3)
    assert [model.id for model in client.models.list()] == ["one", "two"]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("three")
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="one", prompt="a" * 768)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


def test_every_route_but_health_needs_the_key(server):
    routes = [*server.ok("/openapi.json")["paths"], "/openapi.json", "/health/", "/absent"]
    for headers in {}, {"Authorization": "Bearer sesam\xe9"}, {"Authorization": KEY}:
        statuses = {route: server.call(route, headers=headers)[0] for route in routes}
        assert statuses == dict.fromkeys(routes, 401) | {"/health": 200}
    assert server.call("/v1/models", headers={"X-Api-Key": "other"})[0] == 200


@pytest.mark.parametrize("mode", GenerationMode)
def test_schemathesis_finds_no_server_error(server, mode):
    schema = schemathesis.openapi.from_dict(server.ok("/openapi.json"))
    posts = [x.ok() for x in schema.get_all_operations() if x.ok().method == "post"]
    statuses = set()

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.one_of([operation.as_strategy(generation_mode=mode) for operation in posts]))
    def check(case):
        if isinstance(case.body, dict) and "tokenize" not in case.path:
            case.body |= {"max_completion_tokens": 3, "max_output_tokens": 3}
        response = case.call(base_url=server.url, headers=server.headers)
        assert response.status_code < 500 or response.status_code == 501, response.text
        assert response.status_code < 400 or response.json()["error"]["message"]
        statuses.add(response.status_code)

    check()
    assert (200 if mode.is_positive else 400) in statuses


def test_llama_servers_flags_have_their_meaning_and_sigterm_drains(path, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }}\r\n{{ enable_thinking }}{{ a }}", "utf-16")
    flags = f"""-m {path} -fit off -sm tensor -t 1 -fa on --no-mmap --mmap -c 131072 -ngl all
        -ub 2048 -b 100 --prio -1 --host localhost --no-mmproj --spec-draft-n-max 4 -np 2 -cram 16
        --jinja --chat-template-file {template} --temp 0 --top-p 0.95 --top-k 64 -kvu -rea on
        -ctxcp 1 -ctk q8_0 -ctv q4_0 --cache-reuse 256 --no-cache-prompt -kvo --nowebui --min-p 0
        --webui-mcp-proxy --no-warmup --no-context-shift --presence-penalty 0 --repeat-penalty 1
        --chat-template-kwargs {{"a":"bc"}} --device cpu"""
    with in_process(*flags.split()) as server:
        notes = re.findall("^opdock: note: (-[^:,]+)", server.log, re.MULTILINE)
        noted = """--flash-attn --no-mmap --mmap --jinja --kv-unified --kv-offload
            --webui-mcp-proxy --no-context-shift --split-mode --n-gpu-layers -ctk -c"""
        assert sorted(x for x in notes if x != "--prio") == sorted(noted.split())
        assert "8,192 tokens over all requests" in server.log
        assert "Requests: 2 at once, each of up to 4,096 tokens" in server.log
        body = {"messages": HELLO, "max_tokens": 20, "ignore_eos": True}
        first, second = (server.ok("/v1/chat/completions", body) for _ in range(2))
        assert (first["choices"], first["model"]) == (second["choices"], path.name)
        expected = server.ok("/tokenize", {"content": "hello\nTruebc"})["tokens"]
        assert second["usage"]["prompt_tokens"] == len(expected)
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 0

        def in_hand():
            metrics = server.metrics()
            return metrics["requests_running"] + metrics["requests_waiting"] + metrics["length"]

        connections = [server.send("/chat/completions", body | {"max_tokens": 400}) for _ in "abc"]
        eventually(lambda: in_hand() == 5)
        server.process.send_signal(signal.SIGTERM)
        assert [answer_of(x)[1]["usage"]["completion_tokens"] for x in connections] == [400] * 3
        assert server.process.wait(60) == 0
        assert "fail" not in server.process.stderr.read()


def test_an_unknown_flag_and_a_busy_port_are_refused_by_name(refused, path):
    assert "No such option: -tx" in refused("serve", path, "-tx", 4)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: " in refused("serve", path, "--port", port)


def test_other_commands_load_nothing_of_the_server(opdock):
    loaded = opdock("devices", PYTHONPROFILEIMPORTTIME="1").stderr
    assert "opdock_llm.commands.serving" in loaded
    assert not re.findall("pydantic|fastapi|uvicorn|starlette|llguidance|jinja2|tokenizers", loaded)


@pytest.mark.slow
def test_a_short_soak():
    script = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    # A retry allocates about 75 buffers, so at one fault in 100 half of all retries would fail.
    command = [sys.executable, script, "--rounds", "2", "--fault-rate", "0.005"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
def test_a_real_model_answers_and_calls_a_tool(smollm):
    with in_process(smollm, "--device", "cpu", "-t", 1) as server:
        question = [{"role": "user", "content": "What is the capital of France?"}]
        choice = server.chat(question, max_tokens=12)["choices"][0]
        assert ("Paris" in choice["message"]["content"], choice["finish_reason"]) == (True, "stop")
        schema = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
        tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
        question = [{"role": "user", "content": "What is the weather in Paris?"}]
        answer = server.chat(question, tools=tools, tool_choice=tools[0], max_tokens=40)
        (call,) = answer["choices"][0]["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == {"city": "Paris"}
