"""A snapshot of plain data and tensors, which needs none of the care that live objects do."""

import io
from typing import Any

import torch

from ppo_lightning.rollouts.environments import CannotSnapshot


def dump(data: Any) -> dict[str, bytes]:
    file = io.BytesIO()
    torch.save(data, file)
    return {"tensors": file.getvalue()}


def load(snapshot: Any) -> Any:
    if not (isinstance(snapshot, dict) and "tensors" in snapshot):
        raise CannotSnapshot("the checkpoint was saved by another back end")
    return torch.load(io.BytesIO(snapshot["tensors"]), map_location="cpu", weights_only=True)
