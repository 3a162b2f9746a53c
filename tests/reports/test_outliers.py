import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from helpers import cli
from hypothesis import given
from hypothesis import strategies as st

from ppo_lightning.reports.plotted import view

RISE = np.linspace(0, 100, 21)


def spiked(height):
    return np.where(np.arange(21) == 7, height, RISE)


@pytest.mark.parametrize(
    "series",
    [[spiked(-1e6)], [spiked(1e4), RISE], [RISE, RISE, -(RISE**3)], [RISE, RISE, RISE + 1e9]],
    ids=["a spike down", "a spike up", "a run that collapses", "a run that is absurd"],
)
def test_an_outlier_leaves_the_rest_at_least_a_third_of_the_plot(series):
    low, high, _ = view(series, better=1)
    assert low <= 0 and high >= 100 and high - low <= 300


@pytest.mark.parametrize("better", [1, -1])
def test_the_only_run_that_learns_is_no_outlier(better):
    assert view([better * RISE / 100, better * RISE / 100, better * RISE], better) is None


def test_quick_learning_is_shown_whole_unless_its_start_hides_all_else():
    assert view([np.r_[20, 495 + RISE / 20]], better=1) is None
    assert view([np.r_[-1e5, RISE]], better=1)[:2] == (-5, 105)


@given(st.lists(st.tuples(st.floats(-1, 1), st.floats(1, 2)), min_size=1, max_size=6))
def test_runs_of_like_size_are_shown_whole(runs):
    assert view([10 * start + slope * RISE for start, slope in runs]) is None


def test_pages_and_figures_say_what_they_cut_off(logged):
    runs = [logged("a", RISE), logged("a", RISE), logged("b", spiked(-2e6))]
    assert cli("report", *runs) == cli("report", *runs, "--output=figure.svg") == 0
    page = Path("report.html").read_text()
    found = re.search(r"episode/return <small>(.*?)</small>.*?json\">(.*?)</script>", page, re.S)
    assert found[1] == "outliers reach -2e+06"
    assert json.loads(found[2])["layout"]["yaxis"]["range"] == [-5, 105]
    texts = {node.text for node in ElementTree.parse("figure.svg").findall(".//{*}text")}
    assert {found[1], "0", "100"} <= texts
