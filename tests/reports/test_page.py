import json
import re
import shutil
import subprocess
from html import escape
from pathlib import Path

import pytest
import yaml
from helpers import cli

NAME = "</script><img src=x onerror=console.error(1)> & <b>bold</b>"
BROWSER = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-quic", "--no-first-run"]
BROWSER += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
BROWSER += ["--host-resolver-rules=MAP * ~NOTFOUND", "--user-data-dir=profile"]


def write_run(folder, variant, returns, rate=0.1, steps=300):
    Path(folder).mkdir()
    config = {"variant": variant, "model": {"learning_rate": rate, "update_epochs": 3}}
    config["data"] = {"env_id": "Toy-v0", "total_steps": steps}
    Path(folder, "config.yaml").write_text(yaml.safe_dump(config))
    lines = [f"{100 * at},{value},{at},0.01,{at}" for at, value in enumerate(returns, 1)]
    header = "env_steps,episode/return,time/elapsed,policy/kl,own/<i>metric</i>"
    Path(folder, "metrics.csv").write_text("\n".join([header, *lines]))
    return folder


@pytest.fixture
def page():
    runs = [
        write_run("a1", "first", [0, 1, 2]),
        write_run("a2", "first", [0, 3, 6]),
        write_run("b1", NAME, [0, 5, 8], rate=0.2),
        write_run("b2", NAME, [0, 5, 10], rate=0.2),
        write_run("cut", NAME, [0, 99], rate=0.2),
    ]
    assert cli("report", *runs) == 0
    return Path("report.html")


def test_the_page_gives_means_bands_scores_and_what_differs(page):
    text = page.read_text()
    body = " ".join(re.sub(r"<script.*?</script>|<[^>]+>", " ", text, flags=re.S).split())
    name = escape(NAME)
    assert f"first 4.00 2 of 2 runs {name} 9.00 2 of 3 runs" in body
    assert "first 2 of 2 0.40 0.20 to 0.60" in body and "0.50 0.20 to 0.80" in body
    assert "1 of 5 runs did not finish" in body
    assert "model.learning_rate 0.1 0.2" in body and "update_epochs" not in body
    curve = re.search(r"episode/return</figcaption>.*?json\">(.*?)</script>", text, re.S)[1]
    band, mean = json.loads(curve)["data"][:2]
    assert (mean["y"][-1], band["y"][len(mean["y"]) - 1], max(band["y"])) == (4, 2, 6)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_every_plot_offline_with_no_console_error(page):
    flags = ["--enable-logging=stderr", "--virtual-time-budget=20000", "--dump-dom"]
    shown = subprocess.run(
        ["chromium", *BROWSER, *flags, page.resolve().as_uri()],
        capture_output=True,
        text=True,
        timeout=120,
    )
    drawn = re.sub(r"<script.*?</script>", "", shown.stdout, flags=re.S)
    assert drawn.count('class="plot js-plotly-plot"') == drawn.count("<figure>") == 7
    assert "CONSOLE" not in shown.stderr
    assert not re.search(r"<(img|b>bold|i>metric)", re.sub(r'="[^"]*"', "", drawn))
    assert f">{escape(NAME)}</text>" in drawn


def test_bad_input_is_refused_and_overwrites_nothing(capsys):
    run = write_run("run", "x", [1, "oops", 3])
    for args, message in (
        ([run], "line 3"),
        (["nowhere"], "neither a run's folder nor a study's"),
        ([run, "--output=run/metrics.csv"], "the folder's own record"),
    ):
        assert cli("report", *args) == 2
        assert message in capsys.readouterr().err
    assert not list(Path().rglob("*.html"))


def test_sample_responses_stay_text_and_come_with_lengths_and_the_share_cut_off(capsys):
    run = Path(write_run("run", "words", [0, 1, 2]))
    header = "env_steps,episode/return,episode/length,info/finished"
    (run / "metrics.csv").write_text(f"{header}\n100,0,4,0.5\n300,1,2.5,0.75\n")
    samples = [
        {"env_steps": 100, "prompt": "first", "response": "as released", "reward": 0.5},
        {"env_steps": 200, "prompt": "between", "response": "", "reward": 0},
        {"env_steps": 300, "prompt": NAME, "response": "{{ 7*7 }}\n" + NAME, "reward": None},
    ]
    samples[-1] |= {"length": 4, "finished": False}
    lines = "".join(json.dumps(sample) + "\n" for sample in samples)
    (run / "samples.jsonl").write_text(lines + '{"env_steps": 400, "pro')
    assert cli("report", run, "--output=page.html") == 0
    shown = re.search(r"<details.*</details>", Path("page.html").read_text(), re.S)[0]
    text = " ".join(re.sub(r"<[^>]+>", " ", shown).split())
    assert "average 2.5 tokens, and 25% were cut off" in text and "between" not in text
    name = escape(NAME)
    assert (
        f"100 first as released 0.50 \N{EN DASH} 300 {name} {{{{ 7*7 }}}} {name} declined 4 cut off"
        in text
    )

    (run / "samples.jsonl").write_text("[1]\n")
    assert cli("report", run, "--output=page.html") == 0
    assert "samples.jsonl is damaged" in capsys.readouterr().err
