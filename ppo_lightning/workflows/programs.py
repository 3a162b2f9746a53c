"""An agent's greedy actions as one file that runs without this library."""

import importlib.util
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.agents import Agent
from ppo_lightning.errors import SettingError, missing_extra
from ppo_lightning.spaces import Entry, Spaces
from ppo_lightning.storage.files import write_atomically
from ppo_lightning.workflows.program_inputs import ProgramInputs

SUFFIXES = (".onnx", ".pt2")
STATE, NEXT_STATE = "recurrent_state", "next_recurrent_state"


class GreedyPolicy(nn.Module):
    """Batched greedy actions, with normalising, masks, memory and action bounds inside."""

    def __init__(self, agent: Agent, spaces: Spaces, inputs: Sequence[Entry]) -> None:
        super().__init__()
        self.agent = agent
        self.inputs = ProgramInputs(spaces, inputs, agent.mask_axes())
        self.acted = [entry.name for entry in spaces.action]
        state = agent.initial_state(1)
        self.example, self.recurrent = self.inputs.example, bool(state.numel())
        if self.recurrent:
            self.inputs.add(STATE, state.shape[1:], state.dtype)
        # ONNX has one namespace for inputs and outputs.
        self.outputs = [f"action/{name}" if name in self.example else name for name in self.acted]
        self.outputs += [NEXT_STATE] if self.recurrent else []

    def forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        rows = next(iter(inputs.values())).shape[0]
        state = inputs[STATE] if self.recurrent else torch.zeros(rows, 0)
        observation, mask = self.inputs.observation(inputs), self.inputs.mask(inputs)
        decision = self.agent.act(observation, mask, state, None)
        values = [decision.action[name] for name in self.acted]
        if self.recurrent:
            values.append(decision.state)
        return dict(zip(self.outputs, values, strict=True))


def write_program(model: GreedyPolicy, path: Path) -> dict[str, list[str]]:
    """Returns the names of the file's inputs and outputs."""
    if path.suffix not in SUFFIXES:
        raise SettingError(f"the output must end in .onnx or .pt2, and is '{path.name}'")
    if path.suffix == ".onnx" and importlib.util.find_spec("onnxscript") is None:
        raise missing_extra("export", "ONNX export")
    with _frozen(model):
        _write(model, path)
    return {"inputs": list(model.example), "outputs": model.outputs}


def _write(model: GreedyPolicy, path: Path) -> None:
    shapes = {
        name: {axis: torch.export.Dim(label) for axis, label in axes.items()}
        for name, axes in model.inputs.free_axes.items()
    }
    program = torch.export.export(model, (model.example,), dynamic_shapes={"inputs": shapes})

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


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Only for now, since its agent may be one that goes on training."""
    training = [layer for layer in model.modules() if layer.training]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    model.eval().requires_grad_(False)
    try:
        yield
    finally:
        for layer in training:
            layer.training = True
        for parameter in trained:
            parameter.requires_grad_(True)
