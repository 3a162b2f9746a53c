"""How prompts and responses lie in the batch.

A row is one response of up to ``T`` tokens under ``action``, then padding that is not ``valid``.
Its prompt, padded on the left, is folded into ``observation``, ``[B, T, K]``, because every entry
of the batch must begin with the batch's shape.
"""

from collections.abc import Sequence

import torch
from gymnasium.spaces import Discrete
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ppo_lightning.spaces import Spaces

#: No model has this id, so padding is never mistaken for an end-of-text token.
PADDING = -1
#: Any token id. The vocabulary is the agent's affair.
TOKEN_SPACES = Spaces.from_gymnasium(Discrete(2**31 - 1), Discrete(2**31 - 1))


def pad_left(prompts: Sequence[Sequence[int]]) -> Tensor:
    rows = [torch.tensor(prompt) for prompt in prompts]
    return pad_sequence(rows, batch_first=True, padding_value=PADDING, padding_side="left")


def fold(prompts: Tensor, steps: int) -> Tensor:
    padded = pad(prompts, (-prompts.shape[1] % steps, 0), value=PADDING)
    return padded.reshape(len(prompts), steps, -1)


def model_inputs(tokens: Tensor) -> dict[str, Tensor]:
    """Positions count real tokens, so padding on the left changes nothing."""
    mask = (tokens != PADDING).long()
    return {
        "input_ids": tokens.clamp(min=0),
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
    }


def contexts(batch: TensorDict) -> tuple[Tensor, int]:
    """Each prompt with its response, such that the last ``n`` positions each precede an action.

    Returns those tokens and ``n``. Columns that are padding in every row are left out.
    """
    prompts, valid = batch["observation"].flatten(1), batch["valid"]
    width, steps = int((prompts != PADDING).sum(1).max()), max(1, int(valid.any(0).sum()))
    responses = torch.where(valid, batch["action"], PADDING)[:, : steps - 1]
    return torch.cat([prompts[:, -width:], responses], 1), steps


def per_step(values: Tensor, batch: TensorDict) -> Tensor:
    """``[B, n]`` from ``contexts`` as ``[B, T]``, with 0 on padding."""
    return torch.where(batch["valid"], pad(values, (0, batch.shape[1] - values.shape[1])), 0)
