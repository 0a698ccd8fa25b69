"""The live page in headless Chromium, against a real server; and the manual's list of metrics."""

import base64
import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pytest
from PIL import ExifTags, Image
from playwright.sync_api import expect

from tests.generation import unpack
from tests.graphs import save, scale
from tests.http.browsing import PHONE, is_as_wide_as_a_phone, unlock, visiting
from tests.images.files import saved
from tests.models.layouts import write
from tests.serving import MINILM, serving
from tests.speech import RECORDINGS, WHISPER, encode
from tests.tasks import hub_models
from tests.tasks.test_speech import write_voice
from tests.traps import metric

# Markup for the page, and quotes and substitutions for the shell. A name holds no slash.
MARKUP = """<img src=x onerror="document.title='hit'">'$(touch hit)`touch hit`é"""
KEY = "open:sésame"
PIPELINE = """
from typing import Literal

async def predict(models, data: bytes, how: Literal["it's", "b"], sizes: list[int], n: int = 4):
    return [len(data), how, sizes, n]
"""
ECHO = "async def predict(models, model: str):\n    return model"
PLAY = "async (player) => { await player.play(); return player.duration; }"
SPEECH = RECORDINGS / "go-forward.ogg"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    save(scale(2), root / "marked" / f"{MARKUP}.onnx")
    save(scale(3, ("batch", 3, 32, 32)), root / "image.onnx")
    save(scale(1, ("batch", 3, 224, 224)), root / "more/photo.onnx")
    hub_models.colours(root / "more/colours")
    hub_models.counter(root / "more/mood", "sad", "glad", good=[0, 1], bad=[1, 0])
    hub_models.counter(root / "more/ranker", "fit", good=[1], bad=[-1])
    hub_models.reader(root / "more/reader")
    hub_models.names(root / "more/names")
    hub_models.masked(root / "more/masks")
    hub_models.counter(
        root / "more/judge", "neutral", "entailment", "contradiction", good=[0, 1, 0]
    )
    hub_models.detector(root / "more/finder")
    write_voice(root / "voices")
    write(root / "more/echo", {"pipeline.py": ECHO})
    for version, scores in ((1, [0, 1]), (2, [1, 0])):
        hub_models.counter(root / f"repository/fickle/{version}", "sad", "glad", good=scores)
    (root / "repository/fickle/model.yaml").write_text("traffic: {1: 100, 2: 0}")
    unpack("llama", root / "more")
    save(scale(4), root / "sizes" / "own.onnx")
    (root / "sizes" / "pipeline.py").write_text(PIPELINE)
    for version in (1, 2):
        save(scale(version * 10), root / "repository" / "twice" / str(version) / "model.onnx")
    (root / "repository/twice/config.pbtxt").write_text("version_policy { all {} }")
    return root


@pytest.fixture(scope="module")
def server(root):
    models = [root / "marked" / f"{MARKUP}.onnx", root / "image.onnx", root / "sizes"]
    models += [root / "repository", f"it's $text@FILE@={MINILM}", f"speech={WHISPER}"]
    models += [
        *(root / "more").iterdir(),
        root / "voices/held.onnx",
        Path(__file__).parents[1] / "triton/repositories/arithmetic",
    ]
    with serving(*models, "--api-key", KEY, "--deadline-ms", 100_000, "--triton-metrics") as server:
        server.http.headers.update({"Authorization": f"Bearer {KEY}".encode()})
        yield server


@pytest.fixture(scope="module")
def page(browser, server):
    with visiting(browser, server, key=KEY) as page:
        yield page


def opened(page, name):
    row = page.locator("details", has=page.locator("summary", has_text=name)).first
    if row.get_attribute("open") is None:
        row.locator("summary").click()
    return row


def run_copied(page, name, folder):
    """Presses Copy, and runs what reached the clipboard."""
    button = opened(page, name).get_by_role("button", name=re.compile("^Cop"))
    page.evaluate("navigator.clipboard.writeText('')")
    button.click()
    while not (command := page.evaluate("navigator.clipboard.readText()")):
        page.wait_for_timeout(20)
    assert KEY not in command
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    variables = {"PATH": path, "ORTSERVE_API_KEY": KEY, "FILE": str(SPEECH)}
    done = subprocess.run(["sh", "-c", command], capture_output=True, cwd=folder, env=variables)
    assert done.returncode == 0 and not any(folder.iterdir()), done.stderr
    return command, json.loads(done.stdout)


def sent_rows(command):
    return np.array(json.loads(command.rpartition("-d ")[2].strip("'"))["instances"])


def test_markup_in_a_name_stays_text_on_the_page_and_in_the_shell(page, tmp_path):
    command, reply = run_copied(page, MARKUP, tmp_path)
    np.testing.assert_allclose(reply["predictions"], sent_rows(command) * 2, rtol=1e-6)
    row = opened(page, MARKUP)
    expect(row.locator(".name")).to_have_text(MARKUP)
    expect(row.locator("dl")).to_contain_text("Are rows independent?yes")
    assert page.title() == "ortserve" and not page.locator("main img").count()


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_has_its_own_request(page, tmp_path, version):
    command, reply = run_copied(page, f"twicetensorsversion {version}", tmp_path)
    np.testing.assert_allclose(reply["predictions"], sent_rows(command) * version * 10, rtol=1e-6)


def test_a_tensor_too_large_to_show_is_filled_by_the_command(page, tmp_path):
    command, reply = run_copied(page, "imagetensors", tmp_path)
    assert len(command) < 600 and reply["outputs"][0]["data"] == [3] * (3 * 32 * 32)


def test_a_pipelines_request_follows_its_annotations(page, tmp_path):
    _, reply = run_copied(page, "sizespipeline", tmp_path)
    assert reply["predictions"] == [[SPEECH.stat().st_size, "it's", [1], 4]]
    expect(opened(page, "sizes/own")).to_contain_text("a part of sizes, which alone calls it")


def test_text_and_speech_models_show_their_own_routes(page, tmp_path):
    _, reply = run_copied(page, "it's $text", tmp_path)
    assert reply["model"] == "it's $text@FILE@" and len(reply["data"][1]["embedding"]) == 384
    _, reply = run_copied(page, "speechtranscription", tmp_path)
    assert "forward" in reply["text"].lower()


def tried(page, name, **fields):
    """Fills the model's form in, and gives the answer that it shows."""
    form = opened(page, name).locator("form")
    for label, value in fields.items():
        field = form.get_by_label(label)
        field.fill(value) if isinstance(value, str) else field.set_input_files(value)
    form.locator("button").click()
    expect(form.locator("output")).to_contain_text(re.compile(r"^\d{3} in "))
    return int(form.locator("output > span").inner_text()[:3]), form.locator("pre").text_content()


def test_a_model_can_be_tried_with_a_text_an_image_or_a_recording(page):
    for text, label in (("good good", "glad"), ("bad", "sad")):
        assert json.loads(tried(page, "mood", inputs=text)[1])[0][0]["label"] == label
    blue = {
        "name": "b.png",
        "mimeType": "image/png",
        "buffer": saved(Image.new("RGB", (9, 7), "blue")),
    }
    assert json.loads(tried(page, "colours", image=blue)[1])[0]["label"] == "blue"
    status, words = tried(page, "colours", image=SPEECH)
    assert status == 400 and "image" in words
    assert "forward" in tried(page, "speechtranscription", recording=SPEECH)[1].lower()


def test_a_model_can_be_tried_with_tensors(page):
    _, reply = tried(page, "twicetensorsversion 2", JSON='{"instances": [[1, 2, 3, 4]]}')
    assert json.loads(reply) == {"predictions": [[20, 40, 60, 80]]}
    _, reply = tried(page, "imagetensors")
    assert json.loads(reply)["outputs"][0]["data"] == [3] * 12 + ["and 3060 more"]


@pytest.mark.parametrize(("version", "label"), [(1, "glad"), (2, "sad")])
def test_a_versions_row_calls_that_version_whatever_the_traffic(page, tmp_path, version, label):
    name = f"fickletext-classificationversion {version}"
    assert json.loads(tried(page, name, inputs="good")[1])[0][0]["label"] == label
    output = opened(page, name).locator("output")
    expect(output).to_contain_text(f"from version {version}")
    expect(output.locator(".bars")).to_have_text(re.compile(rf"^{label} 0.731\w+ 0.269$"))
    assert f"X-Model-Version: {version}" in run_copied(page, name, tmp_path)[0]


def test_every_entity_is_shown_in_its_text(page):
    _, reply = tried(page, "namestoken", inputs="😀 " + "met adam " * 25)
    assert len(json.loads(reply)) == 25 and len(reply.splitlines()) == 27
    expect(opened(page, "namestoken").locator("mark")).to_have_text(["adamPER"] * 25)


@pytest.mark.parametrize(("orientation", "width", "height"), [(1, 640, 320), (6, 640, 1280)])
def test_boxes_are_drawn_on_their_picture_as_it_is_seen(page, orientation, width, height):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    white = saved(Image.new("RGB", (64, 32), "white"), "JPEG", exif=exif)
    tried(page, "finder", image={"name": "w.jpg", "mimeType": "image/jpeg", "buffer": white})
    address = opened(page, "finder").locator("canvas").evaluate("(canvas) => canvas.toDataURL()")
    drawn = Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB")
    assert drawn.size == (width, height)
    for x, y in ((1, 2), (3, 2), (2, 3)):
        assert drawn.getpixel((x * width // 4, y * height // 4)) == (0x24, 0x57, 0xD6)
    assert drawn.getpixel((width // 2, height // 2)) == (255, 255, 255)


def test_any_number_of_labels_or_documents_is_typed_and_shown_as_bars(page):
    labels = [f"l{n}" for n in range(14)]
    tried(page, "judge", inputs="good", candidate_labels="\n".join(labels) + "\n\n")
    bars = opened(page, "judge").locator(".bars > :nth-child(3n + 1)")
    assert sorted(map(str.strip, bars.all_text_contents())) == sorted(labels)
    tried(page, "ranker", query="who", documents="bad\n<b>\ngood")
    expect(opened(page, "ranker").locator(".bars")).to_have_text("good 0.731<b> 0.500bad 0.269")


def test_a_masks_fillings_are_bars_and_an_answer_is_marked_in_its_context(page):
    tried(page, "masks", inputs="ada ?")
    expect(opened(page, "masks").locator(".bars")).to_have_text(re.compile(r"^good 0.387bad 0.142"))
    tried(page, "reader", question="who", context="😀 <b> met Ada")
    expect(opened(page, "reader").locator(".entities")).to_have_text("😀 <b> met Ada1.000")
    expect(opened(page, "reader").locator("mark")).to_have_text("Ada1.000")


def test_a_voice_is_played(page):
    form = opened(page, "held").locator("form")
    form.locator("button").click()
    assert form.locator("audio").evaluate(PLAY) > 1


def test_a_pipelines_parameter_may_be_called_model(page):
    assert json.loads(tried(page, "echo", model="mine")[1]) == {"predictions": ["mine"]}


def test_a_cut_answer_and_a_silent_recording_are_said_to_be_so(page):
    tried(page, "llama", content="Hello", max_tokens="1")
    expect(opened(page, "llama").locator("output")).to_contain_text("reached max_tokens")
    silence = {"name": "s.wav", "mimeType": "audio/wav", "buffer": encode(np.zeros(16000))}
    tried(page, "speechtranscription", recording=silence)
    expect(opened(page, "speechtranscription").locator("output")).to_contain_text("held no speech")


def test_a_mistyped_number_or_key_is_named(page):
    form = opened(page, "llama").locator("form")
    form.get_by_label("max_tokens").fill("1,000")
    form.locator("button").click()
    expect(form.locator("output")).to_contain_text('Not sentmax_tokens: "1,000" is not')
    status, words = tried(page, "phototensors", JSON='{"input": []}')
    assert status == 400 and "`inputs`" in words


def test_the_links_to_the_figures_carry_the_key(browser, server):
    for link, words in (("Metrics", "ortserve_load"), ("JSON", '"uptime_seconds"')):
        with visiting(browser, server, key=KEY) as page:
            page.get_by_role("link", name=link).click()
            expect(page.locator("body")).to_contain_text(words)


def test_generated_text_and_its_figures_are_shown(page, server):
    before = metric(server, "ortserve_generated_tokens_total")
    assert tried(page, "llama", content="Hello", max_tokens="5")[0] == 200
    assert 0 < metric(server, "ortserve_generated_tokens_total") - before <= 5
    figures = r"(?!0 )[\d.]+ tokens/s\s*first token [\d.]+ m?sbetween tokens [\d.]+ m?s"
    expect(page.locator("#generation")).to_contain_text(re.compile(rf"Generation\s*{figures}"))


def test_the_page_asks_for_the_key_and_says_when_it_is_wrong(browser, server):
    with visiting(browser, server, path="/docs", viewport=PHONE, state="Locked") as page:
        expect(page.locator("#lock")).to_contain_text("API key")
        expect(page.get_by_role("alert")).to_be_empty()
        unlock(page, "sesame")
        expect(page.get_by_role("alert")).to_have_text("The server does not take that key.")
        assert is_as_wide_as_a_phone(page)
        unlock(page, KEY)
        expect(page.locator(".opblock").first).to_be_visible()


# They change what is served, so their examples name no model.
UNTRIED = re.compile("/v2/repository/models/")


def test_every_example_in_the_document_answers_200(server):
    failures = {}
    for path, item in server.http.get("/openapi.json").json()["paths"].items():
        ((method, operation),) = item.items()
        content = operation.get("requestBody", {}).get("content", {})
        body = content.get("application/json", {}).get("example")
        if not UNTRIED.match(path) and (body is not None or not content):
            named = {each["name"]: each["example"] for each in operation.get("parameters", ())}
            filled = path.format(**{key: quote(value, safe="") for key, value in named.items()})
            query = {key: value for key, value in named.items() if f"{{{key}}}" not in path}
            response = server.http.request(method, filled, json=body, params=query)
            if response.status_code != 200:
                failures[path] = response.text
    assert not failures, failures


def test_rows_of_the_api_page_open_and_send_what_they_show(browser, server):
    """One of each kind for which the document has no example to print, and a sound."""
    chosen = "/v1/audio/speech", "/v1/audio/transcriptions", "/v2/models/speech/infer"
    with visiting(browser, server, key=KEY) as page:
        page.get_by_role("link", name="API").click()
        # The photograph comes last, since its answer slows every later step.
        for path in (*chosen, "/v1/models/photo:predict"):
            row = page.locator(".opblock", has=page.locator(f'[data-path="{path}"]'))
            row.locator(".opblock-summary-control").click()
            row.locator(".try-out__btn").wait_for()
            # What froze the tab was an element for each value.
            assert row.locator("*").count() < 2000
            row.locator(".try-out__btn").click()
            if "transcriptions" in path:
                row.locator("input[type=file]").set_input_files(SPEECH)
            else:
                expect(row.locator("textarea")).not_to_have_value("")
            with page.expect_response(lambda reply: reply.request.method == "POST") as answered:
                row.locator(".execute").click()
            assert answered.value.status == 200, (path, answered.value.text())
            if path == "/v1/audio/speech":
                assert row.locator("audio").evaluate(PLAY) > 1
            if "photo" in path:
                answer = row.locator(".live-responses-table")
                expect(answer).to_contain_text("more characters")
                assert "can't parse" not in answer.inner_text()
                with page.expect_download() as saving:
                    answer.locator(".download-contents").click()
                whole = json.loads(Path(saving.value.path()).read_text())
                assert np.shape(whole["predictions"]) == (1, 3, 224, 224)
            row.locator(".opblock-summary-control").click()


def test_the_key_guards_the_figures_and_as_a_password_opens_only_reading(server):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(f"me:{password}".encode()).decode()}

    for path in ("/", "/docs", "/page/exampl%65?model=image", "/status", "/openapi.json"):
        assert server.http.get(path, headers=basic("wrong")).status_code == 401
        assert server.http.get(path, headers=basic(KEY)).status_code == 200
    for path in ("/page/example?model=image", "/status", "/openapi.json", "/metrics"):
        assert server.http.get(path, headers=basic("") | {"Accept": "text/html"}).status_code == 401
    assert server.http.post("/v1/models/image:predict", headers=basic(KEY)).status_code == 401


def test_only_the_pages_own_files_are_served(server):
    for path in ("/page/..%2Fexample.py", "/page/example.py", "/page/example?model=absent"):
        assert server.http.get(path).status_code == 404


def test_the_browser_refuses_markup_and_inline_scripts(browser, server):
    with browser.new_context() as tabs:
        page = tabs.new_page()
        page.goto(server.url)
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")


def test_150_models_fit_a_phone_and_can_be_filtered(browser, server):
    status = server.http.get("/status").json()
    status["models"] = [status["models"][0] | {"name": f"{'long' * 20}{n}"} for n in range(150)]
    with visiting(browser, server, key=KEY, viewport=PHONE) as page:
        opened(page, MARKUP).locator("pre").wait_for()
        assert is_as_wide_as_a_phone(page)
        page.route("**/status", lambda route: route.fulfill(json=status))
        expect(page.locator("details")).to_have_count(150)
        assert is_as_wide_as_a_phone(page)
        page.get_by_role("searchbox").fill("LONG14")
        expect(page.locator("details:visible")).to_have_count(11)


def test_the_page_follows_traffic_and_outlasts_the_server(browser, root):
    arguments = root / "repository/twice/1/model.onnx", "--deadline-ms", 20_000
    with serving(*arguments) as server, visiting(browser, server) as page:
        expect(page.locator("#explanation")).to_have_text("No requests are arriving.")
        expect(page.locator("#deadline")).to_have_text("deadline 20 s")
        sent = 0
        # The page speaks of the last few seconds, so the traffic lasts until it has been seen.
        while not re.search(r"\bp99 \d.* 3 rows on average", shown := _figures(page)):
            server.infer("model", x=np.ones((3, 4), np.float32))
            sent += 1
            page.wait_for_timeout(100)
        assert re.match(r"(?!0 )[\d.]+ requests/s .* actual wait [\d.]+ m?s", shown), shown
        assert server.http.post("/v1/models/model:predict", json={}).status_code == 400
        expect(page.locator("summary > span")).to_contain_text(["model", str(sent), "1", "0"])
        expect(page.locator("#processes")).to_contain_text("worker 0 cpu")

        server.process.terminate()
        server.process.wait(60)
        expect(page.locator("#explanation")).to_have_text("The server does not answer.")
        with serving(root / "image.onnx", port=server.port):
            expect(page.locator("#state")).to_have_text("Ready")
            expect(page.locator("summary .name")).to_have_text(["image"])


def _figures(page):
    """Read in one step, so that all are of the same poll."""
    return page.evaluate("""() => {
        const text = (id) => document.getElementById(id).textContent;
        return `${text("answered")} requests/s p99 ${text("p99")} ${text("actual")} `
            + `${text("rows")} rows on average`;
    }""")


def test_the_manual_lists_every_metric_with_its_labels(server):
    manual = (Path(__file__).parents[2] / "docs/reference/monitoring.md").read_text()
    rows = dict(re.findall(r"^\| `((?:ortserve|nv)_\w+)` \|([^|]*)\|", manual, re.MULTILINE))
    scrape = server.http.get("/metrics").text
    assert set(re.findall(r"^# TYPE (\w+)", scrape, re.MULTILINE)) == set(rows)
    for name, labels in re.findall(
        r"^(\w+?)(?:_bucket|_count|_sum)?\{(.*)\}", scrape, re.MULTILINE
    ):
        found = set(re.findall(r'(\w+)="(?:[^"\\]|\\.)*"', labels)) - {"le"}
        assert found == set(re.findall(r"`(\w+)`", rows.get(name) or rows[f"{name}_count"])), name
