"""The whole loop, with a real schedule and a real notification.

On real pictures: python -m tests.drills.test_loop WORKSPACE NAME FIELD_FOLDER, with a class's folder for each.
"""

import hashlib
import json
import sys
from pathlib import Path

import httpx
from PIL import Image

from tests import bench, heaps, servers
from tests.bench import vendimia, wait_for
from vendimia.data.synthetic import draw_leaf
from vendimia.flows.server import is_up
from vendimia.layout import Workspace
from vendimia.processes import free_port


def close_the_loop(workspace, name, field):
    from prefect.blocks.notifications import CustomWebhookNotificationBlock
    from prefect.settings import PREFECT_API_URL, temporary_settings

    truth = {hashlib.sha256(file.read_bytes()).hexdigest(): file for file in sorted(field.glob("*/*"))}
    vendimia(workspace, "run", "--set", "notify=custom-webhook/alerts")
    api, log = f"http://127.0.0.1:{(port := free_port())}/api", workspace.log("schedule")

    def status(ok):
        return json.loads(vendimia(workspace, "status", "--json", ok=ok).stdout)["datasets"][name]

    def send(files):
        answers = [
            httpx.post(f"{server.url}predict", files={"file": f.read_bytes()}, trust_env=False, timeout=60).json()
            for f in files
        ]
        rows = [each["predictions"][0] for each in answers]
        right = sum(row["label"] == file.parent.name for row, file in zip(rows, files, strict=True))
        print(
            f"{answers[-1]['version']}: {right} of {len(files)} right, {sum(row['status'] == 'ok' for row in rows)} ok"
        )
        return right / len(files)

    with (
        servers.webhook() as (url, messages),
        servers.process("vendimia", "-C", workspace.root, "schedule", "--cron", "* * * * *", "--port", port, log=log),
        bench.serving(workspace, "serve", name, "--collect") as server,
    ):
        wait_for(lambda: is_up(api), pause=0.5)
        with temporary_settings({PREFECT_API_URL: api}):
            CustomWebhookNotificationBlock(name="alerts", url=url, json_data={"text": "{{body}}"}).save("alerts")
        first = status(ok=True)["champion"]
        before = send([truth[key] for key in sorted(truth)])
        print(wait_for(lambda: messages)[0])
        assert "are unfamiliar" in messages[0]
        assert "have drifted" in workspace.dataset(name).report.read_text()
        assert status(ok=False)["pictures_waiting"] > 20

        asked = [row["file"] for row in bench.rows(vendimia(workspace, "queue", name, "--count", 40).stdout)]
        asked = [file for file in asked if Path(file).stem in truth][:20]
        table = workspace.state / "answers.csv"
        table.write_text("".join(f"{file},{truth.pop(Path(file).stem).parent.name}\n" for file in asked))
        wait_for(lambda: not bench.start(workspace, "feedback", name, table).wait(), pause=2)  # between two runs
        print(wait_for(lambda: messages[1:], seconds=900, pause=1)[0])
        wait_for(lambda: httpx.get(f"{server.url}status", trust_env=False).json()["version"] != first)
        assert send(list(truth.values())) > before
        wait_for(lambda: status(ok=True)["answers"] == len(truth), seconds=20)
        assert "have drifted" not in workspace.dataset(name).report.read_text()
        assert (len(asked), len(messages), "is the new champion" in messages[1]) == (20, 2, True)


def test_drift_is_notified_and_labels_and_the_scheduled_run_clear_it(workspace, tmp_path):
    for label, colour in (("rot", "red"), ("healthy", "blue")):
        (tmp_path / "field" / label).mkdir(parents=True)
        for seed in range(40):
            picture = Image.blend(heaps.picture(colour, seed), draw_leaf(label, 500 + seed, 48), 0.3)
            picture.save(tmp_path / "field" / label / f"{seed * 37}.png")
    close_the_loop(workspace, "leaves", tmp_path / "field")


if __name__ == "__main__":
    close_the_loop(Workspace.at(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
