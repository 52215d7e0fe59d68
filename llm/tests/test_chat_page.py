"""The chat page in Chromium, against real servers."""

import contextlib
import itertools
import json
import shutil
import threading

import numpy as np
import PIL.Image
import pytest

from opdock_llm import Model
from opdock_llm.engine.sampler import Sampler
from opdock_llm.server import Settings, bind
from opdock_llm.server.listening import listen
from opdock_llm.server.service import Service

from .seeing.models import seeing_model, sizes
from .serving.browser import DESKTOP, PHONE, Tab, chromium
from .serving.models import Reciter
from .serving.running import PATIENCE, eventually, in_process, in_thread, reciting

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = pytest.mark.usefixtures("needs_cpu")
slow = pytest.mark.slow

CODE = 'def owl():\n\treturn "<b>hoo</b>"'
SCRIPTS = {
    "owls": [
        *(
            "<think>",
            "Owls *are* birds.",
            "</think>",
            "## Ow",
            "ls\n\nThey **hu",
            "nt** at night, ",
        ),
        *("as [this](https://example.org/owls) says.\n\n1. Barn\n", "   - white\n2. Tawny\n\n``"),
        *(f"`python\n{CODE}\n`", "``\n\n| Owl | Span |\n|--", "-|--:|\n| Barn | 90 cm |"),
    ],
    "hostile": [
        "<script>window.ran = 1</script><img src=/seen onerror='window.ran = 1'>\n\n",
        "[a](javascript:window.ran=1) [b](JaVa\tScript:1) [c](data:text/html,x) [d](/seen) ",
        "![e](http://localhost:1/seen.png)\n\n```<svg onload='window.ran = 1'>\n",
        "x" * 300 + "\n```\n" + "y" * 300 + "\n\n" + "| wide " * 30 + "\n" + "|-" * 30 + "\n",
    ],
    "count": ["one ", "two ", "three"],
}


@pytest.fixture(scope="module")
def browser(lacking):
    with chromium(shutil.which("chromium") or lacking("chromium is not on the PATH")) as running:
        yield running


@pytest.fixture(scope="module")
def reciter(write_gguf, byte_level_metadata):
    return Reciter(write_gguf, byte_level_metadata, SCRIPTS)


@pytest.fixture(scope="module")
def server(reciter):
    with reciting(reciter) as peer:
        yield peer


@pytest.fixture
def open_tab(browser, reciter):
    """A message that ends in a script's name gets that script as its reply."""

    def cue(text):
        name = text.split()[-1]
        return reciter.cue(name) if name in SCRIPTS else {"max_tokens": 2}

    with contextlib.ExitStack() as stack:

        def opened(url, device=DESKTOP):
            context = browser.new_context(**device, permissions=["clipboard-read"])
            stack.callback(context.close)
            tab = Tab(context, url, cue)
            stack.callback(lambda: tab.errors and pytest.fail(str(tab.errors)))
            return tab

        yield opened


@pytest.fixture
def paused(monkeypatch):
    """The first reply waits before its third token, until the test sets this event."""
    go_on, calls, sample = threading.Event(), itertools.count(), Sampler.choose

    def waiting(sampler, logits):
        if next(calls) == 2:
            go_on.wait(PATIENCE)
        return sample(sampler, logits)

    monkeypatch.setattr(Sampler, "choose", waiting)
    yield go_on
    go_on.set()


def texts(request):
    return [message["content"] for message in request["messages"]]


def test_a_reply_is_rendered_and_kept_over_a_reload(open_tab, server):
    tab = open_tab(server.url)
    expect(tab.page.get_by_label("Model", exact=True)).to_have_value("tiny")
    tab.page.keyboard.type("<i>On</i> owls\n")
    expect(tab.reply.locator(".speed")).to_contain_text("tokens/s")
    expect(tab.button("Send")).to_be_visible()
    tab.reply.locator(".code").get_by_role("button").click()
    expect(tab.button("Copied")).to_be_visible()
    assert tab.page.evaluate("navigator.clipboard.readText()") == CODE
    for _ in range(2):
        expect(tab.page.locator(".user .text")).to_have_text("<i>On</i> owls")
        shown = tab.reply.locator("h2, strong, a, ol ul li, th, td")
        expect(shown).to_have_text(
            ["Owls", "hunt", "this", "white", "Owl", "Span", "Barn", "90 cm"]
        )
        expect(tab.reply.get_by_text("birds")).to_be_hidden()
        tab.reply.get_by_text("Thoughts").click()
        expect(tab.reply.get_by_text("birds")).to_be_visible()
        tab.page.reload()
    assert all(url.startswith(server.url) for url in tab.urls)


@slow
@pytest.mark.parametrize("device", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_hostile_text_stays_text_and_within_the_screen(open_tab, server, device):
    tab = open_tab(server.url, device)
    tab.ask("z" * 200 + " hostile")
    expect(tab.reply).to_contain_text("<script>window.ran = 1</script><img src=/seen")
    expect(tab.reply.locator("script, img, svg")).to_have_count(0)
    expect(tab.reply.get_by_role("link")).to_have_text(["e"])
    assert tab.page.evaluate("window.ran") is None
    assert not any("seen" in url for url in tab.urls)
    for part in "html", "main":
        width = tab.page.locator(part).evaluate("node => node.scrollWidth")
        assert width <= device["viewport"]["width"]
    expect(tab.button("Send")).to_be_in_viewport(ratio=1)


@slow
def test_a_reply_streams_stops_and_is_retried(open_tab, server, paused):
    tab, cancelled = open_tab(server.url), server.metrics()["cancelled"]
    tab.send("count")
    expect(tab.reply.locator("p").first).to_have_text("one two")
    tab.button("Stop").click()
    expect(tab.reply).to_contain_text("Stopped.")
    eventually(lambda: not server.service._in_flight)
    paused.set()
    eventually(lambda: server.metrics()["cancelled"] == cancelled + 1)
    tab.button("Retry").click()
    expect(tab.page.locator(".assistant .markdown p")).to_have_text(["one two three"])
    tab.ask("owls")
    tab.ask("count")
    assert texts(tab.requests[1]) == ["count"]
    assert texts(tab.requests[-1])[:3] == ["count", "one two three", "owls"]
    assert tab.requests[-1]["messages"][3]["reasoning_content"] == "Owls *are* birds."


@slow
def test_a_reload_keeps_the_part_of_a_reply_that_had_come(open_tab, server, paused):
    tab = open_tab(server.url)
    tab.send("count")
    expect(tab.reply).to_contain_text("one two")
    tab.page.reload()
    expect(tab.reply).to_contain_text("one two")
    expect(tab.reply.get_by_role("alert")).to_have_count(0)


@slow
def test_an_error_is_shown_and_its_message_can_be_edited(open_tab, server):
    tab = open_tab(server.url)
    tab.ask(long := "a " * 2000)
    expect(tab.reply.get_by_role("alert")).to_contain_text("context")
    tab.button("Edit").click()
    expect(tab.prompt).to_have_value(long)
    tab.ask("count")
    assert texts(tab.requests[-1]) == ["count"]
    tab.button("New chat").click()
    expect(tab.reply).to_have_count(0)
    tab.button("Undo").click()
    tab.page.reload()
    expect(tab.reply).to_contain_text("one two three")


@slow
def test_it_asks_for_the_key_and_waits_for_the_model(open_tab, reciter):
    settings = Settings(names=["late"], api_keys=["clé"])
    with bind("127.0.0.1", 0) as listener, listen(listener, settings) as server:
        tab = open_tab(server.url, PHONE)
        key = tab.page.get_by_label("API key")
        key.fill("wrong")
        key.press("Enter")
        expect(tab.page.get_by_text("refused that key")).to_be_visible()
        tab.button("Cancel").click()
        tab.button("Enter the key").click()
        key.fill("clé")
        key.press("Enter")
        expect(tab.page.get_by_role("status").first).to_have_text("The model is loading…")
        tab.send("count")
        expect(tab.reply).to_contain_text("The model is loading…")
        with (
            Model.load(reciter.path, "cpu", threads=1) as model,
            server.answering(Service(model, settings)),
        ):
            expect(tab.reply).to_contain_text("one two three")
            tab.page.reload()
            expect(tab.page.get_by_label("Model", exact=True)).to_have_value("late")
            expect(tab.button("Attach image")).to_be_hidden()
            assert "clé" not in tab.page.evaluate("JSON.stringify(localStorage)")


@slow
def test_large_images_are_sent_and_kept(open_tab, write_gguf, byte_level_metadata, tmp_path):
    text, tower = seeing_model(write_gguf, byte_level_metadata, "qwen35")
    noise = np.random.default_rng(0).integers(256, size=(1500, 2400, 3), dtype=np.uint8)
    PIL.Image.fromarray(noise).save(photo := tmp_path / "noise.bmp")
    (damaged := tmp_path / "cut.bmp").write_bytes(b"BM")
    with in_thread(text, mmproj=tower, **sizes("qwen35")) as server:
        tab = open_tab(server.url)
        expect(tab.button("Attach image")).to_be_visible()
        files = tab.page.locator("input[type=file]")
        files.set_input_files([damaged, photo, photo, photo])
        expect(tab.page.get_by_role("button", name="Remove image")).to_have_count(3)
        expect(tab.page.get_by_text("cut.bmp is not an image")).to_be_visible()
        tab.ask("What is this?")
        expect(tab.reply).to_contain_text("tokens/s")
        assert len(json.dumps(tab.requests[0])) > 5 << 20  # More than localStorage holds.
        tab.page.reload()
        images = tab.page.locator(".user img")
        expect(images).to_have_count(3)
        expect(images.last).to_have_js_property("naturalWidth", 2048)
        tab.page.add_init_script("indexedDB.deleteDatabase('opdock')")
        tab.page.reload()
        expect(tab.page.get_by_text("An image was not kept.")).to_have_count(3)
        tab.ask("And now?")
        assert texts(tab.requests[-1])[0].startswith("What is this?")


COPY = """async (kinds) => {
  const canvas = new OffscreenCanvas(40, 30);
  canvas.getContext("2d").fillRect(0, 0, 20, 30);
  const data = { "image/png": await canvas.convertToBlob() };
  for (const type of kinds) data[type] = new Blob(["owl"], { type });
  await navigator.clipboard.write([new ClipboardItem(data)]);
}"""


@slow
def test_an_image_can_be_pasted_or_dropped(open_tab, write_gguf, byte_level_metadata, tmp_path):
    text, tower = seeing_model(write_gguf, byte_level_metadata, "qwen35")
    PIL.Image.new("RGB", (40, 30)).save(photo := tmp_path / "photo.png")
    with in_thread(text, mmproj=tower, **sizes("qwen35")) as server:
        page = (tab := open_tab(server.url)).page
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        expect(tab.button("Attach image")).to_be_visible()
        attached = page.get_by_role("button", name="Remove image")
        # A screenshot, an image from a page, a file with its name, and then an office's text.
        copied = [], ["text/html"], ["text/plain"], ["text/plain", "text/html"]
        for kinds, count in zip(copied, (1, 2, 3, 3), strict=True):
            page.evaluate(COPY, kinds)
            (tab.prompt if kinds else page.locator("h1")).click()
            page.keyboard.press("ControlOrMeta+v")
            expect(attached).to_have_count(count, timeout=10_000)
        expect(tab.prompt).to_have_value("owl")
        devtools = page.context.new_cdp_session(page)
        data = {"items": [], "files": [str(photo)], "dragOperationsMask": 1}
        for step in "dragEnter", "dragOver", "drop":
            devtools.send("Input.dispatchDragEvent", {"type": step, "x": 99, "y": 99, "data": data})
        expect(attached).to_have_count(4)
        tab.ask("What are these?")
        expect(tab.reply).to_contain_text("tokens/s")
        assert [part["type"] for part in texts(tab.requests[0])[0]] == ["image_url"] * 4 + ["text"]


@slow
def test_a_stored_chat_opens_and_a_later_version_is_left_alone(open_tab, server):
    question = {"role": "user", "content": "Hoo?", "images": []}
    reply = {"role": "assistant", "content": "Hoo.", "thought": "", "ending": "stop"}
    chat = {"format": "opdock-chat", "version": 1, "model": "gone", "messages": [question, reply]}
    tab = open_tab(server.url)
    for version, shown in (1, "Hoo."), (2, "The saved chat cannot be read"):
        stored = json.dumps(chat | {"version": version})
        tab.page.evaluate("text => localStorage.setItem('opdock.chat', text)", stored)
        tab.page.reload()
        expect(tab.page.get_by_text(shown)).to_be_visible()
        tab.ask("count")
    assert tab.page.evaluate("localStorage['opdock.chat']") == stored


@slow
def test_a_routers_models_can_be_picked(open_tab, reciter, tmp_path, write_gguf):
    shutil.copy(write_gguf({}, {}, architecture="bert"), tmp_path / "embedder.gguf")  # Not offered.
    for name in "ab":
        shutil.copy(reciter.path, tmp_path / f"{name}.gguf")
    with in_process("--models-dir", tmp_path, "-dev", "cpu", "-t", 1, "--no-warmup") as router:
        tab = open_tab(router.url)
        picker = tab.page.get_by_label("Model", exact=True)
        picker.select_option("b")
        expect(picker.locator("option")).to_have_text(["a (unloaded)", "b (unloaded)"])
        tab.ask("count")
        expect(tab.reply).to_contain_text("one two three")
        expect(picker.locator("option")).to_have_text(["a (unloaded)", "b (loaded)"])
        picker.select_option("a")
        tab.page.reload()
        expect(picker).to_have_value("a")
        router.ok("/models/unload", {"model": "b"})
        picker.select_option("b")  # The page still takes it for loaded, and must not load it.
        router.process.terminate()
        router.process.wait()
        tab.ask("count")
        expect(tab.reply.get_by_role("alert")).to_have_text("The server cannot be reached.")
        assert not any("props" in url for url in tab.urls)


RENDER = """async ([text, step]) => {
  const { Markdown } = await import("./static/markdown.js");
  const root = document.createElement("div");
  const markdown = new Markdown(root);
  const changes = new MutationObserver(() => {});
  changes.observe(root, { childList: true, subtree: true });
  for (let at = 0; at < text.length; at += step) markdown.push(text.slice(at, at + step));
  markdown.end();
  const added = changes.takeRecords().flatMap((change) => [...change.addedNodes]);
  const work = added.reduce((sum, node) => sum + 1 + node.textContent.length, 0);
  const details = /<\\/?span>| (dir|title|target|rel|class|type)="[^"]*"/g;
  return [root.innerHTML.replace(details, ""), work];
}"""
MARKDOWN = {
    "***a** b* ~~c~~ `d*` ``e`f``": (
        "<p><em><strong>a</strong> b</em> <del>c</del> <code>d*</code> <code>e`f</code></p>"
    ),
    "**a*b*c** _d_": "<p><strong>a<em>b</em>c</strong> <em>d</em></p>",
    r"a_b_c 2 * 3 \* \(x[0]\) **a": r"<p>a_b_c 2 * 3 * \(x[0]\) **a</p>",
    "(http://a.b/c_d), [**e**](http://f/(g))": (
        '<p>(<a href="http://a.b/c_d">http://a.b/c_d</a>), '
        '<a href="http://f/(g)"><strong>e</strong></a></p>'
    ),
    "a\r\nb\n\n* * *\n#c": "<p>a<br>b</p><hr><p>#c</p>",
    "3. a\n\n   b\n  - c\n4. d\n\ne": (
        '<ol start="3"><li><p>a</p><p>b</p><ul><li><p>c</p></li></ul></li>'
        "<li><p>d</p></li></ol><p>e</p>"
    ),
    "> # a\n> - b\n\nc": "<blockquote><h1>a</h1><ul><li><p>b</p></li></ul></blockquote><p>c</p>",
    "- ````md\n  ```\n\n    a\n  ````": (
        "<ul><li><div><div>md<button>Copy</button></div>"
        "<pre><code>```\n\n  a</code></pre></div></li></ul>"
    ),
    "a\nb | c\n-|-\n`d\\|` | e | f": (
        "<p>a</p><div><table><thead><tr><th>b</th><th>c</th></tr></thead>"
        "<tbody><tr><td><code>d|</code></td><td>e | f</td></tr></tbody></table></div>"
    ),
}


@slow
def test_markdown_is_the_same_however_it_is_cut(open_tab, server):
    page = open_tab(server.url).page
    for (text, html), step in itertools.product(MARKDOWN.items(), (1, 3, 1000)):
        assert page.evaluate(RENDER, [text, step])[0] == html


@slow
def test_the_work_of_markdown_grows_with_its_length(open_tab, server):
    page = open_tab(server.url).page
    lines = "a\n", "- a\n", "```\na\n", "a|b\n-|-\n"
    for piece in (*lines, "word ", "*a ", "[", "](", "[a](b", "> ", "- ", "`` `", "|", "~", " "):
        short, long = (
            page.evaluate(RENDER, [piece * (size // len(piece)), 200])[1] for size in (4000, 32000)
        )
        # A rule shows no text at first, so its short form may cost less than its length.
        assert long <= 12 * max(short, 4000), piece
