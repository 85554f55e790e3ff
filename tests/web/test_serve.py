"""`vendimia serve`, as the real command, with real clients."""

import base64
import io
import json
import re
import shutil
import signal
import socket
import struct
import threading
import time
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from fastapi import HTTPException
from PIL import Image
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

import vendimia
from tests import bench, heaps, servers
from vendimia.data.synthetic import draw_leaf, draw_set
from vendimia.flows import launch
from vendimia.labelling import queue
from vendimia.layout import Workspace
from vendimia.serving import following
from vendimia.watching.status import status_of
from vendimia.web import admission
from vendimia.workspace import store, sync
from vendimia.workspace.registry import Registry

TOKEN = "a-token-for-the-tests-only"
TRITON = """
import json, sys
import numpy as np, tritonclient.http as triton
client = triton.InferenceServerClient(sys.argv[1])
assert client.is_server_live() and client.is_server_ready() and client.is_model_ready("leaves", "1")
assert not client.is_model_ready("other") and client.get_server_metadata()["name"] == "vendimia"
[described] = client.get_model_metadata("leaves")["inputs"]
pictures = triton.InferInput(described["name"], [len(sys.argv) - 2], described["datatype"])
pictures.set_data_from_numpy(np.array([open(file, "rb").read() for file in sys.argv[2:]], object))
every = client.infer("leaves", [pictures], request_id="7")
one = client.infer("leaves", [pictures], outputs=[triton.InferRequestedOutput("label", binary_data=False)])
assert every.get_response()["id"] == "7" and one.as_numpy("status") is None
assert [label.decode() for label in every.as_numpy("label")] == one.as_numpy("label").tolist()
print(json.dumps([one.as_numpy("label").tolist(), every.as_numpy("confidence").tolist()]))
"""


def encoded(image, kind="PNG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def huge_png():
    header = b"IHDR" + struct.pack(">IIBBBBB", 9000, 9000, 8, 2, 0, 0, 0)
    return (
        b"\x89PNG\r\n\x1a\n" + struct.pack(">I", 13) + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\0IDAT"
    )


def ask(client, *pictures):
    return client.post("predict", files=[("file", ("a.png", picture)) for picture in pictures])


def rows(model, pictures):
    return [
        {"label": p.label, "confidence": pytest.approx(p.confidence, abs=1e-6), "status": p.status, "reason": p.reason}
        for p in model.predict(pictures)
    ]


@contextmanager
def serving(workspace, *options, **env):
    with bench.serving(workspace, "serve", "leaves", *options, **env) as server:
        yield (client := httpx.Client(base_url=server.url, timeout=60, trust_env=False))
        client.close()
    assert "Traceback" not in server.said


@contextmanager
def proxy(upstream):
    """The origin of a proxy that, like nginx by default, drops the prefix `/leaves` and rewrites Host."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith("/leaves/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {key: value for key, value in self.headers.items() if key != "Host"}
            answer = upstream.request(self.command, self.path.removeprefix("/leaves/"), content=body, headers=headers)
            self.send_response(answer.status_code)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            return self.wfile.write(answer.content)

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def counted(client, **options):
    """The inference requests so far, by their answers' codes."""
    lines = re.findall(r'vendimia_requests_total{code="(\d+)"} (\d+)', client.get("metrics", **options).text)
    return Counter({int(code): int(count) for code, count in lines})


@pytest.fixture(scope="module")
def two_versions(trained, tmp_path_factory):
    workspace = Workspace.at(shutil.copytree(trained.root, tmp_path_factory.mktemp("served") / "ws"))
    bench.run_here(workspace, "candidates.tiny.size=24")
    for noted in ("answers", "queue"):  # by other tests' sorts
        shutil.rmtree(workspace.state / noted, ignore_errors=True)
    launch.move_champion(workspace, "leaves", "v1")
    return workspace


@pytest.fixture
def copy(two_versions, tmp_path):
    return Workspace.at(shutil.copytree(two_versions.root, tmp_path / "ws"))


@pytest.fixture(scope="module")
def client(trained, tmp_path_factory):
    with serving(Workspace.at(shutil.copytree(trained.root, tmp_path_factory.mktemp("one") / "ws"))) as client:
        yield client


def test_the_answers_are_predicts_and_a_bad_picture_fails_alone(client, trained, tmp_path):
    pictures = [encoded(draw_leaf("rot", 900)), b"no picture", encoded(heaps.picture("blue", 0)), b""]
    answer, model = ask(client, *pictures, huge_png()).json(), vendimia.load("leaves", trained.root)
    too_large = {"label": "", "confidence": 0, "status": "unreadable", "reason": "more than 65 megapixels"}
    assert answer == {"version": "v1.0.0", "predictions": [*rows(model, pictures), too_large]}
    (file := tmp_path / "blue.png").write_bytes(pictures[2])
    [row] = bench.rows(bench.vendimia(trained, "predict", "leaves", file, "--details").stdout)
    assert (row["status"], row["reason"], row["version"]) == ("unsure", answer["predictions"][2]["reason"], "v1.0.0")
    samples = {
        s.name: s for family in text_string_to_metric_families(client.get("metrics").text) for s in family.samples
    }
    assert samples["vendimia_model_info"].labels["version"] == "v1.0.0"
    assert samples["vendimia_request_seconds_count"].value >= 1


def test_the_open_inference_protocol_with_tritons_client_and_as_json(client, trained, leaves):
    files = sorted(leaves.glob("*/*"))[::20]
    expected = vendimia.load("leaves", trained.root).predict(files)
    address = f"{client.base_url.host}:{client.base_url.port}"
    labels, confidences = json.loads(bench.command("python", "-c", TRITON, address, *files).stdout)
    assert (labels, confidences) == (
        [e.label for e in expected],
        pytest.approx([e.confidence for e in expected], abs=1e-5),
    )

    data = [[base64.b64encode(files[0].read_bytes()).decode()], [str(files[1])], ["http://127.0.0.1:9/a.jpg"]]
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [3, 1], "data": data}]}
    answer = client.post("v2/models/leaves/versions/v1.0.0/infer", json=request).json()
    outputs = {each["name"]: each["data"] for each in answer["outputs"]}
    assert (answer["model_version"], outputs["label"]) == ("v1.0.0", [expected[0].label, "", ""])
    assert outputs["status"][1:] == ["unreadable"] * 2
    assert client.post("v2/models/leaves/versions/2/infer", json=request).status_code == 404


@pytest.mark.parametrize(
    ("code", "path", "request_"),
    [
        (400, "predict", {}),
        (400, "predict", {"json": {"url": "http://127.0.0.1:9/a.jpg"}}),
        (400, "predict", {"files": {"file": (None, "/some/path.jpg")}}),
        (400, "predict", {"data": {"file": "/some/path.jpg"}}),
        (400, "predict", {"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}),
        (400, "v2/models/leaves/infer", {"content": b"{"}),
        (
            400,
            "v2/models/leaves/infer",
            {"json": {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [2], "data": ["AA=="]}]}},
        ),
        (400, "v2/models/leaves/infer", {"content": b"{}", "headers": {"Inference-Header-Content-Length": "-1"}}),
        (400, "v2/models/leaves/infer", {"json": {"inputs": [{"name": "image", "data": [0.5] * 150_000}]}}),
        (403, "predict", {"headers": {"Origin": "http://pictures.example"}}),
        (403, "predict", {"headers": {"Origin": "http://localhost:1", "Sec-Fetch-Site": "same-site"}}),
        (403, "predict", {"headers": {"Host": "pictures.example", "Sec-Fetch-Site": "same-origin"}}),
        (413, "predict", {"files": {"file": huge_png()}}),
        (413, "predict", {"files": [("file", b"x")] * (admission.MAX_PICTURES + 1)}),
        (413, "predict", {"files": {"file": bytes(admission.MAX_BODY)}}),
        (413, "v2/models/leaves/infer", {"content": iter([bytes(2**20)] * 40)}),
        (415, "predict", {"content": b"x", "headers": {"Content-Encoding": "gzip"}}),
    ],
)
def test_a_bad_request_gets_its_code_and_a_sentence(client, code, path, request_):
    before, response = counted(client), client.post(path, **request_)
    assert counted(client) - before == {code: 1}
    assert (response.status_code, list(response.json())) == (code, ["error"])


def test_past_the_limits_of_waiting_requests_and_pictures_it_refuses_and_then_recovers():
    limits = admission.Admission()
    for counts in ([1] * admission.MAX_REQUESTS, [admission.MAX_WAITING_PICTURES]):
        with ExitStack() as waiting:
            for count in counts:
                waiting.enter_context(limits.pictures(count))
            with pytest.raises(HTTPException) as refusal:
                waiting.enter_context(limits.pictures(1))
        assert (refusal.value.status_code, refusal.value.headers) == (429, {"Retry-After": "1"})


def test_a_picture_gets_the_same_answer_however_it_is_sent(client):
    picture = encoded(draw_leaf("rot", 901))
    expected, url = ask(client, picture).json(), f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    for way in (
        {"content": picture, "headers": {"Content-Type": "image/png"}},
        {"content": picture, "headers": {"Content-Type": "application/x-www-form-urlencoded"}},
        {"content": iter([picture[:99], picture[99:]])},
        {"content": url},
        {"files": {"file": (None, url)}},
    ):
        assert client.post("predict", **way).json() == expected
    data = [url, base64.urlsafe_b64encode(picture + b"x" * (4 - len(picture) % 3)).decode().rstrip("=")]
    request = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [2], "data": data}]}
    labels = client.post("v2/models/leaves/infer", json=request).json()["outputs"][0]["data"]
    assert labels == [expected["predictions"][0]["label"]] * 2


def test_a_phones_50_megapixel_photo_is_answered_as_predict_answers_it(client, trained):
    photo = encoded(draw_leaf("rot", 902).resize((8160, 6144), Image.Resampling.NEAREST), "JPEG")
    assert ask(client, photo).json()["predictions"] == rows(vendimia.load("leaves", trained.root), [photo])


@pytest.mark.parametrize("path", ["", "v2/health/live", "v2/health/ready", "v2/models/leaves/ready", "status"])
def test_head_is_answered_as_get_is(client, path):
    response, length = client.head(path), str(len(client.get(path).content))
    assert (response.status_code, response.content, response.headers["Content-Length"]) == (200, b"", length)


def test_the_page_works_behind_a_proxy_with_a_prefix(client, browser, leaves):
    with proxy(client) as origin:
        page, codes = browser.new_page(), set()
        page.on("response", lambda response: codes.add(response.status))
        page.goto(f"{origin}/leaves/")
        page.set_input_files("#drop input", next(leaves.glob("rot/*")))
        expect(page.locator("figcaption")).to_contain_text(re.compile(r"rot, \d+%"))
    assert codes == {200}


def test_only_an_allowed_origins_page_may_ask_and_a_prefix_may_stay_in_the_path(copy, client, browser):
    call = """url => fetch(url, {method: "POST", body: "x", headers: {"Content-Type": "image/png"}})
        .then(response => response.json()).then(answer => answer.version, () => "refused")"""
    with proxy(client) as allowed, proxy(client) as other:
        options = "--allow-origin", f"{allowed}/", "--allow-origin", "https://pictures.example", "--prefix", "a/b/"
        with serving(copy, *options) as asked:
            for origin, expected in ((allowed, "v1.0.0"), (other, "refused")):
                (page := browser.new_page()).goto(f"{origin}/leaves/status")
                assert page.evaluate(call, f"{asked.base_url}a/b/predict") == expected
            hosts = ("pictures.example", "other.example")
            assert [asked.get("status", headers={"Host": host}).status_code for host in hosts] == [200, 403]


def test_after_sigterm_it_says_that_it_is_not_ready_and_still_answers_for_a_while(copy):
    picture = encoded(draw_leaf("rot", 1))
    with (
        bench.serving(copy, "serve", "leaves", "--drain", 2) as server,
        httpx.Client(base_url=server.url, trust_env=False) as client,
        socket.create_connection(address := (client.base_url.host, client.base_url.port)) as slow,
    ):
        slow.sendall(b"POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(picture))
        assert client.get("v2/health/ready").status_code == 200
        server.send_signal(signal.SIGTERM)
        bench.wait_for(lambda: client.get("v2/health/ready").headers.get("Connection") == "close", 2)
        assert [client.get(f"v2/health/{kind}").status_code for kind in ("live", "ready")] == [200, 503]
        assert ask(client, picture).status_code == 200
        bench.wait_for(lambda: not servers.listens(address[1]), 30)
        slow.sendall(picture)
        assert slow.recv(99).startswith(b"HTTP/1.1 200")
        assert server.wait(30) == 0


def test_beyond_loopback_it_needs_a_token_and_the_page_asks_for_it(copy, browser, leaves):
    assert "needs a token" in bench.vendimia(copy, "serve", "leaves", "--host", "0.0.0.0", ok=False).stderr
    with serving(copy, VENDIMIA_TOKEN=TOKEN) as client:
        assert [client.get(path).status_code for path in ("v2/health/live", "metrics", "status", "v2")] == [
            200,
            401,
            401,
            401,
        ]
        assert client.post("predict", headers={"Authorization": f"Bearer {TOKEN}x"}).status_code == 401
        assert counted(client, headers={"Authorization": f"Bearer {TOKEN}"}) == {401: 1}
        page, file = browser.new_page(), next(leaves.glob("rot/*"))
        page.goto(str(client.base_url))
        page.set_input_files("#drop input", file)
        expect(page.locator("figcaption")).to_contain_text("The token is missing")
        page.fill("#token", TOKEN)
        page.set_input_files("#drop input", file)
        expect(page.locator("figcaption").first).to_contain_text(re.compile(r"rot, \d+%.*v1\.0\.0"))


def test_promotions_and_rollbacks_under_load_fail_no_request_and_mix_no_versions(copy):
    pictures, stop = [encoded(draw_leaf("rot", 900 + n)) for n in range(3)], threading.Event()
    expected = {
        version: rows(vendimia.load(f"leaves@{version}", copy.root), pictures) for version in ("v1.0.0", "v2.0.0")
    }
    assert expected["v1.0.0"] != expected["v2.0.0"]

    def load(client):
        answers = []
        while not stop.wait(0.01):
            answers.append(ask(client, *pictures).raise_for_status().json())
        return answers

    with serving(copy) as client, ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, client) for _ in range(3)]
        try:
            for version in ["v2.0.0", "v1.0.0"] * 3:
                registry = Registry(copy, "leaves")
                registry.promote(registry.find(version)) if version == "v2.0.0" else registry.rollback()
                bench.wait_for(lambda version=version: ask(client, b"").json()["version"] == version, 30)
        finally:
            stop.set()
        answers = [answer for each in loads for answer in each.result()]
    assert {answer["version"] for answer in answers} == expected.keys()
    assert all(answer["predictions"] == expected[answer["version"]] for answer in answers)


def test_a_champion_that_cannot_be_loaded_leaves_the_old_one_serving_also_after_a_restart(copy):
    registry = Registry(copy, "leaves")
    broken = store.versioned_folder(copy, "leaves", registry.find("v2"), copy.dataset("leaves").model)[
        "head.safetensors"
    ]
    broken.unlink()
    broken.write_bytes(b"damaged")
    for is_first in (True, False):
        with serving(copy) as client:
            if is_first:
                registry.promote(registry.find("v2"))
            [problem] = bench.wait_for(lambda: status_of(copy, "leaves").problems, 30)
            assert "v2.0.0 cannot be loaded" in problem
            assert "v2.0.0 cannot be loaded" in client.get("status").json()["problem"]
            assert ask(client, encoded(draw_leaf("rot", 1))).json()["version"] == "v1.0.0"
        assert status_of(copy, "leaves").servers == []


def test_it_follows_a_git_remote_from_a_fresh_clone_and_changes_none_of_its_tags(copy, tmp_path):
    bench.command("git", "init", "--bare", "--initial-branch=main", tmp_path / "origin")
    bench.git(copy, "remote", "add", "origin", tmp_path / "origin")
    bench.command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=copy.root)
    bench.git(copy, "commit", "-m", "Add a remote", ".dvc/config")
    sync.push(copy)
    bench.command("git", "clone", tmp_path / "origin", tmp_path / "clone")
    tags = bench.git(clone := Workspace.at(tmp_path / "clone"), "tag")
    with serving(clone, "--poll", 1) as client:
        for version, champion in (("v2", "v2.0.0"), (None, "v1.0.0")):
            launch.move_champion(copy, "leaves", version)
            bench.wait_for(lambda champion=champion: ask(client, b"").json()["version"] == champion, 60)
            assert status_of(clone, "leaves").champion == champion
        (tmp_path / "origin").rename(tmp_path / "gone")
        assert "cannot follow" in bench.wait_for(lambda: client.get("status").json()["problem"], 30)
    assert bench.git(clone, "tag") == tags


def test_a_stalled_git_remote_does_not_hold_up_the_start(copy, tmp_path, monkeypatch):
    monkeypatch.setattr(following, "START_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        bench.git(copy, "remote", "add", "origin", f"git://127.0.0.1:{silent.getsockname()[1]}/ws")
        bench.command("dvc", "remote", "add", "-d", "store", tmp_path / "store", cwd=copy.root)
        started, follower = time.monotonic(), following.Follower(copy, "leaves")
        assert time.monotonic() - started < 30
        assert (follower.current.version.version, follower.problem) == (
            "v1.0.0",
            "It cannot follow the Git remote 'origin' (it does not answer).",
        )


def test_the_registry_is_read_only_after_a_tag_has_changed(copy, monkeypatch):
    follower, reads, read = following.Follower(copy, "leaves"), [], following.newest_registry
    monkeypatch.setattr(following, "newest_registry", lambda *args: reads.append(args) or read(*args))

    def served():
        for _ in range(3):
            follower.look()
        return follower.current.version.version, len(reads)

    assert served() == ("v1.0.0", 1)
    (registry := Registry(copy, "leaves")).promote(registry.find("v2"))
    bench.git(copy, "pack-refs", "--all")
    assert served() == ("v2.0.0", 2)
    bench.git(copy, "tag", "--delete", registry.tag_of(registry.assignments[-1]))
    assert served() == ("v1.0.0", 3)


def test_drift_is_raised_and_only_with_collect_are_pictures_kept_for_the_queue(copy, tmp_path):
    draw_set(tmp_path / "usual", {"healthy": 6, "mildew": 12, "rot": 12}, first=900)
    strange = [encoded(heaps.picture(colour, seed)) for colour in ("red", "blue") for seed in range(10)]
    copies = [encoded(heaps.picture("red", 0), "JPEG", quality=quality, subsampling=0) for quality in range(75, 95)]
    with serving(copy) as client:
        ask(client, *(file.read_bytes() for file in (tmp_path / "usual").glob("*/*")), *copies, *strange[:1] * 9)
    assert (status_of(copy, "leaves").answers, status_of(copy, "leaves").problems) == (31, [])
    assert not (copy.state / "collected").exists()
    with serving(copy, "--collect") as client:
        ask(client, *strange)
        bench.wait_for(lambda: "vendimia_drift 1.0" in client.get("metrics").text, 30)
    found = json.loads(bench.vendimia(copy, "status", "--json", ok=False).stdout)
    assert (found["ok"], found["datasets"]["leaves"]["pictures_waiting"]) == (False, 20)
    assert "100% of the last 20 pictures are unfamiliar" in found["datasets"]["leaves"]["drift"][0]
    assert sum("collected" in row["file"] for row in bench.rows(queue.table(copy, "leaves", 50))) == 20
