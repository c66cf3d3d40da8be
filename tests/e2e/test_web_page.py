"""The page at "/", in headless Chromium."""

import json
import re

import pytest

pytest.importorskip("selenium")
from browser import DESKTOP_SIZE, PHONE_SIZE, Browser, is_chromium_installed
from harness import MODEL, build_http_request, wait_until
from selenium.webdriver import Keys
from wire import AGENT_TEMPLATE, LONG_REQUEST

MARKUP = '<img src="/unexpected" onerror="document.title=1"><script>document.title=1</script> &lt;b&gt;'


@pytest.fixture(scope="module")
def shared_browser():
    if not is_chromium_installed():
        pytest.skip("chromium and chromedriver are not installed")
    with Browser() as browser:
        yield browser


@pytest.fixture
def open_page(shared_browser):
    """open_page(daemon) returns the browser. Any script error or policy violation then fails the test."""
    browser = shared_browser

    def load_page(daemon, *screen):
        browser.emulate_screen(*screen)
        browser.get_log("performance")  # discards earlier requests
        browser.get(daemon.url)
        browser.wait_for_text("#server-status", "Ready")
        wait_until(lambda: browser.switch_to.active_element.tag_name != "body", "a field has the focus")
        return browser

    yield load_page
    browser.execute_script("localStorage.clear(); sessionStorage.clear()")
    browser.get("about:blank")
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def get_requests(browser):
    """The requests since the previous call."""
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    return [event["params"]["request"] for event in events if event["method"] == "Network.requestWillBeSent"]


def get_chat_bodies(browser):
    return [
        json.loads(request["postData"]) for request in get_requests(browser) if request["method"] == "POST"
    ]


def press_tab_until(browser, selector):
    for _ in range(30):
        browser.press_keys(Keys.TAB)
        if browser.switch_to.active_element == browser.query_selector(selector):
            return
    pytest.fail(f"the Tab key does not reach {selector}")


def test_the_page_needs_no_key_and_may_load_nothing(serve_model, tiny_directory):
    response = serve_model(tiny_directory, "--api-key", "k").get("/")
    assert (response.status, response.headers["Content-Type"]) == (200, "text/html; charset=utf-8")
    assert response.headers["Content-Security-Policy"].startswith("default-src 'none'; connect-src 'self';")
    assert response.body.count(b"</script>") == 1 and response.body.endswith(b"</html>\n")


def test_a_keyboard_chat_sends_settings_and_history_and_folds_reasoning(serve_script, open_page):
    daemon = serve_script(["<think>", "Plan.", "</think>", "**Hé", "llo**"], chat_template=AGENT_TEMPLATE)
    browser = open_page(daemon)
    browser.wait_for_text("#model-name", MODEL)
    browser.press_keys(Keys.ENTER, "one", Keys.SHIFT, Keys.ENTER, Keys.NULL, "two", Keys.ENTER)
    browser.wait_for_turns(1)
    assert browser.get_texts(".content strong") == ["Héllo"]
    assert re.fullmatch(
        r"[\d.,K]+ tokens/s · 6 tokens · first in \d+ ms", browser.get_texts(".statistics")[0]
    )
    assert "Plan." not in browser.query_selector(".assistant").text
    press_tab_until(browser, "[name=system]")
    browser.press_keys("Be brief.", Keys.TAB, "0", Keys.TAB, "0.5", Keys.TAB, "7", Keys.TAB, "4")
    press_tab_until(browser, "summary")
    browser.press_keys(Keys.ENTER)
    wait_until(lambda: "Plan." in browser.query_selector(".assistant").text, "the reasoning unfolds")
    press_tab_until(browser, "#prompt")
    browser.press_keys("three", Keys.ENTER)
    browser.wait_for_text(".statistics", "token limit reached")

    first, second = get_chat_bodies(browser)
    assert first.keys() == {"messages", "stream", "stream_options"}
    assert [(message["role"], message["content"]) for message in second["messages"]] == [
        ("system", "Be brief."),
        ("user", "one\ntwo"),
        ("assistant", "**Héllo**"),
        ("user", "three"),
    ]
    assert {"temperature": 0, "top_p": 0.5, "top_k": 7, "max_tokens": 4}.items() <= second.items()

    browser.query_selector("#new-chat").click()
    browser.press_keys("four", Keys.ENTER)
    browser.wait_for_turns(1)
    assert [message["content"] for message in get_chat_bodies(browser)[0]["messages"]] == [
        "Be brief.",
        "four",
    ]
    browser.refresh()
    assert browser.query_selector("[name=top_k]").get_property("value") == "7"


def test_no_text_becomes_markup_or_causes_a_request(serve_script, serve_model, open_page):
    answer = f"{MARKUP}\n\n[a](javascript:alert(1)) ![b](http://127.0.0.1/unexpected)\n```<i>\n{MARKUP}"
    scripted = serve_script(["<think>", MARKUP, "</think>", answer], chat_template=AGENT_TEMPLATE)
    daemon = serve_model(scripted.directory, name="<i>model</i>")
    browser = open_page(daemon)
    browser.press_keys(MARKUP, Keys.ENTER)
    browser.wait_for_turns(1)
    browser.query_selector("summary").click()
    browser.wait_for_text(".reasoning p", MARKUP)
    assert browser.get_texts(".user, .content > p:first-child, pre") == [MARKUP] * 3
    assert browser.get_texts("a") == ["b"]
    assert browser.get_texts("img, i, b, main script") == []
    assert browser.title == "<i>model</i> · tokamak"
    urls = {request["url"] for request in get_requests(browser) if not request["url"].startswith("data:")}
    assert urls == {daemon.url + path for path in ("/", "/metrics", "/v1/models", "/v1/chat/completions")}


def test_the_page_asks_for_the_key_until_it_is_right(serve_script, open_page):
    browser = open_page(serve_script(["Hello"], "--api-key", "clé"))
    wait_until(lambda: browser.query_selector("#key").is_displayed(), "the page asks for the key")
    browser.press_keys("wrong", Keys.ENTER)
    browser.wait_for_text("#key-error", "rejected")
    browser.press_keys("clé", Keys.ENTER)
    wait_until(lambda: not browser.query_selector("#key").is_displayed(), "the key is accepted")
    browser.press_keys("x", Keys.ENTER)
    browser.wait_for_text(".content", "Hello")
    browser.refresh()
    browser.wait_for_text("#model-name", MODEL)


def test_charts_follow_the_server_and_stopping_cancels_the_request(
    serve_model, long_context_directory, open_page
):
    daemon = serve_model(long_context_directory, "--max-num-seqs", 1, "--block-size", 16)
    browser = open_page(daemon)
    for _ in range(2):
        daemon.request_completion("x" * 40, max_tokens=1)
    browser.wait_for_text("#cache-hits", "40% since start")
    assert browser.get_texts("#cache-hits .chart-value") == ["40%"]
    with daemon.connect().send(build_http_request("POST", "/v1/completions", LONG_REQUEST)):
        browser.wait_for_text("#queue .chart-value", "1")
        browser.press_keys("x", Keys.ENTER)
        browser.wait_for_text("#queue", "1 waiting")
        for chart in "#throughput", "#kv-cache":
            wait_until(lambda: browser.get_texts(f"{chart} .chart-value")[0] not in ("0", "0%"), "it rises")  # noqa: B023
            assert browser.get_texts(f"{chart} path.line")
        browser.press_keys(Keys.ESCAPE)
        browser.wait_for_text(".statistics", "stopped")
        browser.press_keys("y", Keys.ENTER)
        wait_until(lambda: daemon.log.count("status=499") == 1, "the first request is cancelled")
        wait_until(lambda: daemon.get_metric_sum("vllm:num_requests_waiting") == 1, "the second one waits")
        browser.query_selector("#stop").click()
        wait_until(lambda: daemon.log.count("status=499") == 2, "the second request is cancelled")
    daemon.stop()
    browser.wait_for_text("#server-status", "Unreachable")


def test_a_rejected_message_shows_the_error_and_stays_out_of_the_history(tiny_daemon, open_page):
    browser = open_page(tiny_daemon)
    browser.query_selector("[name=max_tokens]").send_keys("99999")
    browser.query_selector("#prompt").send_keys("x", Keys.ENTER)
    browser.wait_for_text(".assistant .error", "max_tokens")
    browser.query_selector("[name=max_tokens]").send_keys(Keys.BACKSPACE * 4)
    browser.query_selector("#send").click()
    browser.wait_for_text(".statistics", "tokens/s")
    assert browser.get_texts(".assistant .error") == []
    assert get_chat_bodies(browser)[1]["messages"] == [{"role": "user", "content": "x"}]


def test_it_fits_a_phone_and_follows_the_color_scheme(serve_script, open_page):
    daemon = serve_script(["w" * 200, "\n\n```\n" + "c" * 200 + "\n```\n", "|wide" * 30 + "\n" + "|-" * 30])
    browser = open_page(daemon, PHONE_SIZE)
    browser.press_keys("u" * 60, Keys.ENTER)
    browser.wait_for_turns(1)
    find_overflow = """return [...document.querySelectorAll("html, header, aside, #transcript-viewport")]
        .filter((element) => element.scrollWidth > element.clientWidth).map((element) => element.tagName)"""
    views = {"metrics": "#charts", "settings": "#settings", "chat": "#prompt"}
    for view, selector in views.items():
        browser.query_selector(f"nav [data-view={view}]").click()
        assert [other for other in views.values() if browser.query_selector(other).is_displayed()] == [
            selector
        ]
        assert browser.execute_script(find_overflow) == []
    assert browser.execute_script("return innerWidth") == PHONE_SIZE[0]

    for color_scheme in "light", "dark":
        browser.emulate_screen(DESKTOP_SIZE, color_scheme)
        background, text = (
            int(re.search(r"\d+", browser.query_selector("body").value_of_css_property(name))[0])
            for name in ("background-color", "color")
        )
        assert (background - text if color_scheme == "light" else text - background) > 200


MARKDOWN_CASES = {
    "a *b* __c__ ~~d~~": "<p>a <em>b</em> <strong>c</strong> <del>d</del></p>",
    "***a***": "<p><em><strong>a</strong></em></p>",
    "**a *b***": "<p><strong>a <em>b</em></strong></p>",
    "***a** b*": "<p><em><strong>a</strong> b</em></p>",
    "snake_case_name, 2 * 3 * 4, \\*a\\*, **open": "<p>snake_case_name, 2 * 3 * 4, *a*, **open</p>",
    "`*a*` ``b`c``": "<p><code>*a*</code> <code>b`c</code></p>",
    "## a\r\n#b\n***": "<h2>a</h2><p>#b</p><hr>",
    "> a\n> > b": "<blockquote><p>a</p><blockquote><p>b</p></blockquote></blockquote>",
    "3. a\n  - b\n\n4. c": '<ol start="3"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
    "- a\n\t- b": "<ul><li><p>a</p><ul><li><p>b</p></li></ul></li></ul>",
    "- a\n  ````\n  ```\n   *b*\n  ````\nc": "<ul><li><p>a</p><pre><code>```\n *b*</code></pre></li></ul>"
    "<p>c</p>",
    "a|b\n-|-:\n`c\\|d`|e": "<table><thead><tr><th>a</th><th>b</th></tr></thead>"
    "<tbody><tr><td><code>c|d</code></td><td>e</td></tr></tbody></table>",
    "[*a*](http://h/(b)) (http://h/c_d).": '<p><a href="http://h/(b)"><em>a</em></a> '
    '(<a href="http://h/c_d">http://h/c_d</a>).</p>',
}


def test_markdown_is_rendered(tiny_daemon, open_page):
    script = """return arguments[0].map((text) => {
        const container = createElement("div");
        renderMarkdown(container, text);
        for (const header of container.querySelectorAll(".code-header")) header.remove();
        return container.innerHTML.replace(/<\\/?div.*?>| (class|title|target|rel)=".*?"/g, "");
    })"""
    assert open_page(tiny_daemon).execute_script(script, list(MARKDOWN_CASES)) == list(
        MARKDOWN_CASES.values()
    )


FUZZ_SCRIPT = r"""
const pieces = ["*", "**", "_", "~~", "`", "```", "\n", "\n\n", "\r", "\u2028", " ", "  ", "\t", "> ", "- ",
    "1. ", "# ", "|", "-|-", ":", "[", "]", "](", "](http://h)", ")", "!", "\\", "<b>", "javascript:",
    "http://", "é"];
let state = 1;
const getRandomIndex = (count) => (state = (state * 48271) % 2147483647) % count;
const getRandomPiece = () => pieces[getRandomIndex(pieces.length)];
const texts = pieces.map((piece) => piece.repeat(10000) + "x");
while (texts.length < 10000) texts.push(Array.from({ length: getRandomIndex(30) }, getRandomPiece).join(""));
const allowedTags = "p,h1,h2,h3,h4,h5,h6,hr,blockquote,ul,ol,li,div,span,button,pre,code,em,strong,del," +
    "table,thead,tbody,tr,th,td,a[href^='http://']";
const countLetters = (text) => text.split("é").length;
const container = createElement("div");
return texts.filter((text) => {
    renderMarkdown(container, text);
    const linkTargets = [...container.querySelectorAll("a")].map((link) => link.title);
    const hasLostText = countLetters(text) > countLetters(container.textContent + linkTargets);
    return hasLostText || container.querySelector(`:not(${allowedTags})`);
}).slice(0, 5);
"""


def test_random_markdown_loses_no_text_and_creates_only_allowed_elements(tiny_daemon, open_page):
    assert open_page(tiny_daemon).execute_script(FUZZ_SCRIPT) == []
