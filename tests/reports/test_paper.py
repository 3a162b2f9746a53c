import csv
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import cli

NAMES = ["[a] 50% & $x^2$ #1", r"_b \input{x} <i>|~ --fast", "=SUM(A1)"]
COST = ["--metric=episode/cost", "--lower_is_better"]


@pytest.fixture
def runs(logged):
    return [
        logged(NAMES[0], [0, 2], cost=[0, 0.001]),
        logged(NAMES[0], [0, 6], cost=[0, 0.003]),
        logged(NAMES[1], [0, 8], cost=[0, 0.005]),
        logged(NAMES[1], [0, 10], cost=[0, 0.005]),
        logged(NAMES[1], [99], cost=[0]),
        logged(NAMES[2], [0, 5], cost=[0, 0.004]),
    ]


def table(*args):
    assert cli("report", *args, "--output=table.csv") == 0
    with Path("table.csv").open() as file:
        return list(csv.DictReader(file))


def test_a_csv_table_has_means_and_scores_and_its_names_stay_text(runs, capsys):
    first, second, third = table(*runs)
    assert [row["variant"] for row in (first, second, third)] == [*NAMES[:2], "'=SUM(A1)"]
    wanted = {"Toy-v0 mean": 4, "Toy-v0 std": 8**0.5, "score": 0.4, "score high": 0.6}
    assert {key: float(first[key]) for key in wanted} == pytest.approx(wanted)
    assert (second["Toy-v0 counted"], second["Toy-v0 runs"]) == ("2", "3")
    assert float(second["difference"]) == pytest.approx(0.5)
    assert third["Toy-v0 std"] == third["score low"] == first["difference"] == ""
    assert "1 of 6 runs did not finish" in capsys.readouterr().err


def test_any_metric_is_scored_from_its_worst_run_to_its_best(runs):
    def scores(*flags):
        return [float(row["score"]) for row in table(*runs, *flags)]

    assert scores(*COST) == pytest.approx([0.75, 0, 0.25])
    assert scores("--metric=episode/cost") == pytest.approx([0.25, 1, 0.75])
    assert cli("report", *runs, *COST) == 0
    page = Path("report.html").read_text()
    assert "Final episode/cost (lower is better)" in page and "<td>0.002 <small>2 of 2" in page
    assert re.search(r"Learning curves</h3>.*?<figcaption>(.*?)<", page, re.S)[1] == "episode/cost"


def test_what_a_score_leaves_out_is_said(logged, capsys):
    runs = [logged("a", [0, 1]), logged("a", [0, 1], "More"), logged("b", [0, 2])]
    assert cli("report", *runs, logged("b", [0, -1], "Hard"), "--output=table.tex") == 0
    for text in (capsys.readouterr().err, Path("table.tex").read_text()):
        assert "Hard is in no score" in text and "The score of b lacks More." in text


def test_runs_of_one_name_are_grouped_by_their_settings(logged):
    runs = [logged("same", [0, 1], total_steps=steps) for steps in (200, 100, 100, 200, 100)]
    assert [(row["variant"], row["Toy-v0 runs"]) for row in table(*runs)] == [
        ("same", "2"),
        ("same (2)", "3"),
    ]


def test_self_play_is_scored_against_the_fixed_opponents(logged):
    file = Path(logged("a", [0, 0], cost=[0, 0.75]), "metrics.csv")
    file.write_text(file.read_text().replace("episode/cost", "versus/fixed/return"))
    (row,) = table("run00")
    assert (row["metric"], row["Toy-v0 mean"]) == ("versus/fixed/return", "0.75")


def test_a_latex_table_marks_a_cell_that_lacks_runs(runs):
    assert cli("report", *runs, "--output=table.tex") == 0
    text = Path("table.tex").read_text()
    assert r"& $4.0 \pm 2.8$ & $0.40\ [0.20, 0.60]$ \\" in text and r"$9.0 \pm 1.4$ (2/3)" in text
    assert r"{[}a{]} 50\% \& \$x\textasciicircum{}2\$ \#1 &" in text and r"\input" not in text


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and Poppler"
)
def test_latex_prints_the_names_as_they_were_typed(runs):
    for output in ("table.tex", "figure.pdf"):
        assert cli("report", *runs, *COST, f"--output={output}") == 0
    Path("paper.tex").write_text(
        r"\documentclass{article}\begin{document}\input{table}\end{document}"
    )
    subprocess.run(["pdflatex", "-halt-on-error", "paper"], check=True, capture_output=True)
    paper, figure = (
        subprocess.check_output(["pdftotext", "-layout", name, "-"], text=True)
        for name in ("paper.pdf", "figure.pdf")
    )
    assert all(part in paper for part in ("[a] 50% &", r"\input{x} <i>|", "--fast", "=SUM(A1)"))
    assert all(name in figure for name in NAMES)


@pytest.mark.parametrize("flags", [[], ["--figure=scores", "--width=5"]])
def test_a_figure_has_its_width_and_holds_names_as_text(runs, flags):
    assert cli("report", *runs, *flags, "--output=figure.svg") == 0
    root = ElementTree.parse("figure.svg").getroot()
    assert root.get("width") == ("360pt" if flags else "234pt")
    assert set(NAMES) <= {node.text for node in root.findall(".//{*}text")}


def test_a_pdf_is_a_column_wide_and_has_no_type_3_font(runs):
    assert cli("report", *runs, "--output=figure.PDF") == 0
    content = Path("figure.PDF").read_bytes()
    assert b"/MediaBox [ 0 0 234 " in content and b"/Type3" not in content


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--metric=episode/cots"], "the nearest are episode/cost"),
        (["--output=a.png"], ".html, .pdf, .svg, .tex or .csv"),
        (["--output=run00/metrics.csv"], "the folder's own record"),
        (["--output=a.tex", "--width=3"], "need an --output that ends in .pdf"),
        (["--output=a.pdf", "--width=240"], "in inches"),
        (["--output=a.pdf", "--figure=scores", *COST], "no finished run beats the worst run"),
    ],
)
def test_what_cannot_be_written_is_refused(logged, flags, message, capsys):
    run = logged("one", [0, 1], cost=[0, 1])
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    assert cli("report", run, *flags) == 2
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before
