import pytest
from helpers import cli, rows

#: By then each scores about twice what is asked.
STEPS = {"reinforce": 70_000, "reinforce_to_go": 40_000, "reinforce_baseline": 34_000}
STEPS |= {"a2c": 24_000, "trpo": 24_000}


@pytest.mark.parametrize(("config", "steps"), STEPS.items(), ids=STEPS)
def test_the_baseline_learns_cartpole(config, steps):
    """Random play scores 22."""
    flags = ["--seed_everything=0", "--run_dir=run", "--report=false", "--model.schedules=null"]
    assert cli("fit", "--config", config, f"--data.total_steps={steps}", *flags) == 0
    assert float(rows("run")[-1]["episode/return"]) > 90
