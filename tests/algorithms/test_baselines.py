import pytest
from helpers import cli, rows


@pytest.mark.parametrize(
    "config", ["reinforce", "reinforce_to_go", "reinforce_baseline", "a2c", "trpo"]
)
def test_the_baseline_learns_cartpole(config):
    """Random play scores 22."""
    flags = ["--seed_everything=0", "--run_dir=run", "--report=false", "--model.schedules=null"]
    steps = 100_000 if config == "reinforce" else 40_000
    assert cli("fit", "--config", config, f"--data.total_steps={steps}", *flags) == 0
    assert float(rows("run")[-1]["episode/return"]) > 90
