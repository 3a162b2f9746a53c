"""A trained policy, rebuilt from a checkpoint alone."""

import os
from typing import Any

import numpy as np
import torch
from tensordict.nn import TensorDictModule

from ppo_lightning.agents import Agent
from ppo_lightning.errors import SettingError, first_line
from ppo_lightning.language.agent import LanguageAgent
from ppo_lightning.language.prompts import as_prompt
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.spaces.reading import outside_choices, reader
from ppo_lightning.storage import checkpoints
from ppo_lightning.storage.recipes import from_recipe


class Policy:
    """Acts in one environment, on the CPU. Its normaliser is frozen."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self.agent = agent.eval()
        self.spaces = spaces
        self.inputs = [
            entry for entry in spaces.observation if entry.name in agent.policy_inputs(spaces)
        ]
        self.reset()

    def reset(self) -> None:
        """Start an episode: forget whatever a recurrent policy has seen."""
        self.state = self.agent.initial_state(1)

    @torch.no_grad()
    def predict(self, observation: Any, *, action_mask: Any = None, sample: bool = False) -> Any:
        """Take what the environment gives, and return what ``env.step`` takes.

        Samples come from torch's global generator, so ``torch.manual_seed`` repeats them.
        """
        inputs = {entry.name: _read(entry, observation) for entry in self.inputs}
        mask = self._mask(observation, action_mask)
        decision = self.agent.act(
            inputs, mask, self.state, torch.default_generator if sample else None
        )
        self.state = decision.state
        actions = {
            e.name: decision.action[e.name].numpy().astype(e.dtype) for e in self.spaces.action
        }
        return self.spaces.nest_action(actions, 0)

    def to_torchrl(self, env: Any) -> TensorDictModule:
        """A module for ``env.rollout``, which reads and writes what ``env``'s specs describe.

        It is greedy, except under ``ExplorationType.RANDOM``, which TorchRL's collectors set.
        """
        from ppo_lightning.interop.torchrl_policy import as_tensordict_module  # slow to import

        return as_tensordict_module(self.agent, self.spaces, env)

    def _mask(self, observation: Any, mask: Any) -> torch.Tensor | None:
        if mask is None and self.spaces.mask_source == "observation" and MASK in observation:
            mask = observation[MASK]
        if mask is None:
            if self.spaces.mask_source:
                raise SettingError(
                    "this policy was trained with action masks; pass predict an action_mask"
                )
            return None
        if not self.spaces.mask_size:
            raise SettingError("this policy has no discrete action that a mask could apply to")
        flat = self.spaces.flatten_mask(mask)[None]
        if self.spaces.empty_action_choices(flat).size:
            raise SettingError("action_mask allows no action")
        return torch.from_numpy(flat)


class TextPolicy(Policy):
    """A language model's policy: it takes a prompt, and gives the response."""

    agent: LanguageAgent

    def __init__(self, agent: LanguageAgent, spaces: Spaces, max_tokens: int) -> None:
        super().__init__(agent, spaces)
        #: The most tokens in a response; at first, the run's ``rollout_steps``.
        self.max_tokens = max_tokens

    def predict(self, observation: Any, *, action_mask: Any = None, sample: bool = False) -> str:
        """``observation`` is text, or a list of messages that have ``role`` and ``content``."""
        if action_mask is not None:
            raise SettingError("a language model takes no action_mask")
        model, generator = self.agent.policy, torch.default_generator if sample else None
        prompt = model.encode(as_prompt(observation), self.max_tokens)
        response, _ = model.generate(torch.tensor([prompt]), self.max_tokens, generator)
        return model.decode(prompt, response[0].tolist())

    def to_torchrl(self, env: Any) -> TensorDictModule:
        raise SettingError("a language model's policy is no TorchRL module; export its folder")


def _read(entry: Entry, observation: Any) -> torch.Tensor:
    try:
        value = np.array(reader(entry)(observation), entry.stored_dtype)
    except (LookupError, TypeError, ValueError) as error:
        raise SettingError(
            f"predict takes one observation that holds ({entry}): {first_line(error)}"
        ) from error
    if not np.isfinite(value).all():
        raise SettingError(f"'{entry.name}' holds NaN or infinity")
    if entry.categorical and outside_choices(entry, value).any():
        raise SettingError(f"{value.tolist()} is outside the observation's space ({entry})")
    return torch.from_numpy(value)[None]


def load_policy(path: str | os.PathLike[str], *, agent: Agent | None = None) -> Policy:
    """Load a checkpoint, or a run folder's ``last.ckpt``.

    ``agent``, newly made, stands in for one whose class or arguments the checkpoint cannot give.
    """
    return policy_from(checkpoints.read_checkpoint(path), agent)


def policy_from(checkpoint: dict[str, Any], agent: Agent | None = None) -> Policy:
    saved = checkpoint[checkpoints.KEY]
    if agent is None:
        if saved["agent"] is None:
            raise SettingError(
                "this checkpoint cannot rebuild its agent; use load_policy(path, agent=...)"
            )
        agent = from_recipe(saved["agent"], Agent, torch.nn.Module)
        if not isinstance(agent, Agent):
            raise SettingError("the checkpoint does not describe an Agent")
    spaces = Spaces.from_plain(saved["spaces"])
    with torch.random.fork_rng(devices=[]):  # the first weights are thrown away
        agent.build(spaces, critic=saved["critic"])
    weights = checkpoint["state_dict"].items()
    try:
        agent.load_state_dict(
            {k.removeprefix("agent."): v for k, v in weights if k.startswith("agent.")}
        )
    except RuntimeError as error:
        raise SettingError(
            f"the saved weights do not fit {type(agent).__name__} as it is now: {error}"
        ) from error
    if isinstance(agent, LanguageAgent):
        return TextPolicy(agent, spaces, saved["rollout_steps"])
    return Policy(agent, spaces)
