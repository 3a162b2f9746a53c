"""A policy as one file or folder that runs without this library."""

import importlib.util
import logging
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.errors import SettingError, missing_extra
from ppo_lightning.spaces import MASK, Entry
from ppo_lightning.spaces.tensors import as_stored
from ppo_lightning.storage.files import write_atomically, write_folder
from ppo_lightning.storage.trust import reading_runs
from ppo_lightning.workflows.game_policy import GamePolicy
from ppo_lightning.workflows.policy import Policy, TextPolicy, load_policy

STATE, NEXT_STATE = "recurrent_state", "next_recurrent_state"


class GreedyPolicy(nn.Module):
    """Batched greedy actions, with normalising, masks, memory and action bounds inside."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.agent = policy.agent
        self.inputs = policy.inputs
        self.observed = [entry.name for entry in policy.inputs]
        self.acted = [entry.name for entry in policy.spaces.action]
        # Two rows, because a dimension of size 1 would be taken as fixed.
        self.example = {
            entry.name: torch.zeros(2, *entry.shape, dtype=_input_dtype(entry))
            for entry in policy.inputs
        }
        state = policy.agent.initial_state(2)
        self.masked, self.recurrent = policy.spaces.mask_source is not None, bool(state.numel())
        if self.masked:
            self.example[MASK] = torch.ones(2, policy.spaces.mask_size, dtype=torch.bool)
        if self.recurrent:
            self.example[STATE] = state
        # ONNX has one namespace for inputs and outputs.
        self.outputs = [f"action/{name}" if name in self.example else name for name in self.acted]
        self.outputs += [NEXT_STATE] if self.recurrent else []

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        observation = {entry.name: as_stored(entry, inputs[entry.name]) for entry in self.inputs}
        state = (
            inputs[STATE] if self.recurrent else torch.zeros(inputs[self.observed[0]].shape[0], 0)
        )
        decision = self.agent.act(observation, inputs[MASK] if self.masked else None, state, None)
        values = [decision.action[name] for name in self.acted]
        if self.recurrent:
            values.append(decision.state)
        return dict(zip(self.outputs, values, strict=True))


def _input_dtype(entry: Entry) -> torch.dtype:
    return entry.stored_type if entry.origin is None else torch.float64


def export(
    run: str | os.PathLike[str],
    *,
    output: str,
    adapter: bool = False,
    team: str | None = None,
    trust: bool = False,
) -> dict[str, list[str]]:
    """Write the policy for deployment, and return the names of a file's inputs and outputs.

    Args:
        run: A run folder or a checkpoint.
        output: A file ending in .onnx, or in .pt2 for torch.export. For a language model, a folder.
        adapter: For a language model, write its LoRA adapter in place of the merged model.
        team: In a game with several teams, whose networks to write.
        trust: Allow importing a module that lies in the run's own folder.
    """
    with reading_runs(run, trust=trust):  # exporting imports more libraries as it goes
        return _write(load_policy(run), Path(output).expanduser(), adapter, team)


def _write(policy: Policy, path: Path, adapter: bool, team: str | None) -> dict[str, list[str]]:
    if isinstance(policy, TextPolicy):
        if path.suffix in (".onnx", ".pt2"):
            raise SettingError("a language model is exported as a folder; name one with --output")
        write_folder(path, policy.agent.export_adapter if adapter else policy.agent.export)
        return {}
    if adapter:
        raise SettingError("--adapter is for language models; leave it out")
    if isinstance(policy, GamePolicy):
        policy = policy.of_team(team)
    elif team is not None:
        raise SettingError("--team is for games with many agents; leave it out")
    if path.suffix not in (".onnx", ".pt2"):
        raise SettingError(f"--output must end in .onnx or .pt2, and is '{path.name}'")
    if path.suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise missing_extra("export", "ONNX export")
    model = GreedyPolicy(policy).eval().requires_grad_(False)
    shapes = {"inputs": {name: {0: torch.export.Dim("batch")} for name in model.example}}
    program = torch.export.export(model, (model.example,), dynamic_shapes=shapes)

    def write(partial: Path) -> None:
        if path.suffix == ".pt2":
            with partial.open("wb") as file:
                torch.export.save(program, file)
            return
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it lists absent optional packages
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            converted: Any = torch.onnx.export(
                program, input_names=list(model.example), output_names=model.outputs, verbose=False
            )
        partial.write_bytes(converted.model_proto.SerializeToString())

    write_atomically(path, write)
    return {"inputs": list(model.example), "outputs": model.outputs}
