"""Chromium, and the chat page as its user works it."""

import contextlib
import json

from .running import PATIENCE

DESKTOP = {"viewport": {"width": 1100, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 700}, "is_mobile": True, "has_touch": True}


@contextlib.contextmanager
def chromium(executable):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=1000 * PATIENCE)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-gpu"])


class Tab:
    """The chat page. `fields` gives what to add to a chat's request, from its last text."""

    def __init__(self, context, url, fields=lambda text: {}):
        self.page, self._fields = context.new_page(), fields
        self.requests, self.urls, self.errors = [], [], []
        self.page.set_default_timeout(1000 * PATIENCE)
        self.page.on("request", lambda request: self.urls.append(request.url))
        self.page.on("pageerror", self.errors.append)
        self.page.on("console", self._note_violation)
        self.page.route("**/v1/chat/completions", self._add_fields)
        self.page.goto(url)
        self.prompt = self.page.get_by_role("textbox", name="Message")
        self.reply = self.page.locator("article.assistant").last

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def send(self, text):
        self.prompt.fill(text)
        self.button("Send").click()

    def ask(self, text):
        count = self.page.locator("article").count()
        self.send(text)
        self.page.locator("[aria-busy=false] article").nth(count + 1).wait_for()

    def _add_fields(self, route):
        self.requests.append(body := route.request.post_data_json)
        content = body["messages"][-1]["content"]
        text = content if isinstance(content, str) else content[-1]["text"]
        route.continue_(post_data=json.dumps(body | self._fields(text)))

    def _note_violation(self, message):
        if "Content Security Policy" in message.text:
            self.errors.append(message.text)
