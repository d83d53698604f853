"""The page at /, in a real browser against the real server."""

import json
import os
import re
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from loraplex.launch.cli import main
from tests.support.browser import chromium
from tests.support.server import wait_for

ATTACK = "<img src=x onerror=alert(1)>"
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser(operated):
    broken = operated.tiny.adapters / "page" / ATTACK
    broken.mkdir(parents=True)
    (broken / "adapter_config.json").write_text(json.dumps({"peft_type": "<b>NEW</b>"}))
    for source in ("full", "wide"):
        words = ["adapters", "push", str(operated.tiny.adapters / source), "page/s"]
        assert main([*words, "--url", operated.gateway, "--admin-key=admin-key"]) == 0
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser, operated):
    """It may fetch only from the gateway, and no script may fail."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda x: x.url.startswith(operated.gateway) or faults.append(x.url))
        page.goto(operated.gateway)
        expect(page.locator("#notice")).to_have_text("Enter a valid API key.")
        yield page
        assert not faults


def sign_in(page, key="all-key"):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#notice")).to_be_empty()


def choose(page, *names):
    while page.locator("article").count() < len(names):
        page.get_by_role("button", name="Add a column").click()
    for index, name in enumerate(names):
        page.locator(".model").nth(index).fill(name)


def settle(page):
    expect(page.locator('article[aria-busy="false"]')).to_have_count(
        page.locator("article").count()
    )


def test_four_columns_answer_side_by_side_from_the_keyboard(operated, page):
    sign_in(page)
    choose(page, *(names := ["page/s@1", "page/s", "full:0.5+q-v:1", "moods"]))
    expect(page.get_by_role("button", name="Add a column")).to_be_disabled()
    page.get_by_label("Prompt").focus()
    page.keyboard.type("the fox")
    for key in ("Tab", "Enter", "Tab", "Tab", "Tab", "9", "Control+Enter"):
        page.keyboard.press(key)
    settle(page)
    for index, name in enumerate(names[:3]):
        chat = {"model": name, "messages": [{"role": "user", "content": "the fox"}]}
        reply = operated.call(
            "all", "/v1/chat/completions", chat | {"max_tokens": 9, "temperature": 0}
        )
        assert (
            page.locator(".answer").nth(index).text_content()
            == reply.json()["choices"][0]["message"]["content"]
        )
    expect(page.locator(".speed").nth(1)).to_contain_text(
        re.compile(r"page/s@2 · \d tokens.*first after")
    )
    (found,) = operated.call("all", "/classify", {"model": "moods", "input": "the fox"}).json()[
        "data"
    ]
    expected = {f"{label}{p:.1%}" for label, p in zip(found["labels"], found["probs"], strict=True)}
    assert (set(page.locator(".score").all_text_contents()), "<b>glad</b>" in str(expected)) == (
        expected,
        True,
    )


def test_a_models_words_are_text_and_escape_stops_it(operated, page):
    def adding(**fields):
        def change(route):
            route.continue_(post_data=json.dumps(route.request.post_data_json | fields))

        page.route("**/v1/chat/completions", change)

    sign_in(page)
    choose(page, "q-v", "nobody")
    page.get_by_label("Prompt").fill("a")
    adding(choice=[f"<think><i>hm</i></think>{ATTACK}"])
    page.get_by_role("button", name="Run").click()
    settle(page)
    assert page.locator(".answer, .thinking div, article .error").all_text_contents() == [
        *("<i>hm</i>", ATTACK, ""),
        *("", "", "no adapter 'nobody'"),
    ]
    assert page.locator("img, i").count() == 0

    before = operated.metric("requests_total", adapter="q-v", outcome="CANCELLED")
    adding(n=128, max_tokens=290, ignore_eos=True)
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer").first).to_contain_text(re.compile(r"^(?!<img).+", re.DOTALL))
    page.keyboard.press("Escape")
    expect(page.locator(".speed").first).to_contain_text("stopped")
    wait_for(lambda: operated.metric("requests_total", adapter="q-v", outcome="CANCELLED") > before)


def test_the_copied_requests_run_and_hold_no_key(operated, page):
    sign_in(page)
    choose(page, "q-v")
    page.get_by_label("Prompt").fill(prompt := 'it\'s $(exit 1) `a` \\n "é"\n')
    chat = {"messages": [{"role": "user", "content": prompt}]}
    count = operated.call("all", "/tokenize", chat).json()["count"]
    env = os.environ | {"LORAPLEX_API_KEY": "all-key", "no_proxy": "*"}
    for language, program in (("curl", "sh"), ("Python", sys.executable)):
        page.locator(".speed").first.evaluate("(node) => node.replaceChildren()")
        page.get_by_role("button", name=f"Copy as {language}").first.click()
        expect(page.locator(".speed").first).to_have_text("Copied")
        code = page.evaluate("navigator.clipboard.readText()")
        output = subprocess.run(
            [program, "-c", code], env=env, capture_output=True, text=True
        ).stdout
        assert (re.search(r"prompt_tokens\W+(\d+)", output)[1], "all-key" in code) == (
            str(count),
            False,
        )


def test_the_list_is_searched_among_ten_thousand_and_shows_only_the_keys_own(operated, page):
    many = operated.tiny.adapters / "many"
    many.mkdir()
    for number in range(10_000):
        (many / str(number)).symlink_to("../q-v")
    try:
        sign_in(page)
        page.get_by_role("link", name="Adapters").click()
        page.get_by_label("Search").fill("MANY/")
        expect(page.locator("#count")).to_have_text("10,000 adapters. The first 100 are shown")
        page.get_by_label("Search").fill("many/9876")
        expect(page.locator("tbody td")).to_contain_text(["many/9876", "1", "KiB", "on disk"])
    finally:
        many.rename(operated.home / "many")
    operated.call("all", "/v1/completions", {"model": "page/s@1", "prompt": "a"})
    page.get_by_label("Search").fill("page/")
    expect(page.locator("tbody tr")).to_contain_text(
        [
            re.compile(f"{re.escape(ATTACK)}.*refused.*<b>NEW</b>"),
            re.compile(r"page/s.*1, 2 \(current\)\d+ requests"),
        ]
    )
    assert page.locator("img, b").count() == 0
    page.get_by_role("button", name="1", exact=True).click()
    expect(page.locator(".model").last).to_have_value("page/s@1")

    sign_in(page, "acme-key")
    page.get_by_role("link", name="Adapters").click()
    expect(page.locator("#count")).to_have_text("0 adapters")
    page.get_by_label("Search").fill("q-")
    expect(page.locator("tbody td:first-child")).to_have_text(["q-v"])


def test_it_fits_a_phone_and_follows_the_dark_scheme(page):
    sign_in(page)
    choose(page, "a", "b", "c", "d" * 200)
    page.set_viewport_size({"width": 320, "height": 640})
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    page.get_by_role("link", name="Adapters").click()
    expect(page.locator("tbody tr").first).to_be_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 320
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colours = page.evaluate(
            "['color', 'backgroundColor'].map((x) => getComputedStyle(document.body)[x])"
        )
        text, ground = (int(re.search(r"\d+", colour)[0]) for colour in colours)
        assert (text - ground if scheme == "dark" else ground - text) > 180
