from helpers import ROOT

import ppo_lightning


def test_the_reference_has_every_public_name():
    lines = (ROOT / "docs/reference.md").read_text().splitlines()
    assert [
        name for name in ppo_lightning.__all__ if f"::: ppo_lightning.{name}" not in lines
    ] == []
