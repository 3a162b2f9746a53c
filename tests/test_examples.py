import runpy
import sys
from pathlib import Path

import pytest
from helpers import ROOT
from tiny_language import save_model

from ppo_lightning import GAE, TD0, MonteCarlo

EXAMPLES = ROOT / "examples"
TRAINING = sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"bias_variance"})


@pytest.mark.parametrize("name", TRAINING)
def test_the_example_trains(name, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, save_model()] if name == "custom_reward" else [name])
    model = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")["model"]
    assert model.env_steps >= 5_000 and model.metrics["policy/kl"] > 0


def test_lambda_trades_a_poor_critics_bias_for_variance():
    example = runpy.run_path(str(EXAMPLES / "bias_variance.py"), run_name="__main__")
    assert Path("bias_variance.png").read_bytes().startswith(b"\x89PNG")
    measure, batch, gamma = example["measure"], example["batch"], example["GAMMA"]
    short, middle, long = (
        measure(estimator, batch) for estimator in (TD0(gamma), GAE(gamma, 0.8), MonteCarlo(gamma))
    )
    assert short[0] > middle[0] > long[0] and short[1] < middle[1] < long[1]
    # With the true values for a critic, as with no critic at all, only sampling error is left.
    exact = measure(TD0(gamma), example["episodes"](example["exact_values"]()))
    assert max(exact[0], long[0]) < 1e-4
    assert exact[1] == pytest.approx(example["REWARD_NOISE"] ** 2, rel=0.05)
