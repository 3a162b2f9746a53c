from pathlib import Path

import pytest
import yaml


@pytest.fixture
def logged():
    """Writes a run's folder from lists of values, and returns its name."""

    def write(variant, returns, env_id="Toy-v0", total_steps=200, **others):
        folder = Path(f"run{len(list(Path().glob('run*'))):02}")
        folder.mkdir()
        data = {"env_id": env_id, "total_steps": total_steps}
        (folder / "config.yaml").write_text(yaml.safe_dump({"variant": variant, "data": data}))
        header = ["env_steps", "episode/return", *(f"episode/{key}" for key in others)]
        rows = zip(range(100, 100 * len(returns) + 1, 100), returns, *others.values(), strict=True)
        lines = [",".join(map(str, row)) for row in [header, *rows]]
        (folder / "metrics.csv").write_text("\n".join(lines) + "\n")
        return str(folder)

    return write
