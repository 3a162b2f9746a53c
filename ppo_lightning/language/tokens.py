"""How prompts and responses lie in the batch.

A row is one response of up to ``T`` tokens under ``action``, then padding that is not ``valid``.
Its prompt, padded on the left, is folded into ``observation``, ``[B, T, K]``, because every entry
of the batch must begin with the batch's shape. The model reads every token that is not
``PADDING``, so clearing ``valid`` takes a token out of the loss, and not out of the text.
"""

from collections.abc import Callable, Sequence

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


def by_length(
    function: Callable[..., Sequence[Tensor]], prompts: Tensor, *others: Tensor
) -> tuple[Tensor, ...]:
    """Apply it to the rows of each prompt length in turn, so that it meets no padded prompt."""
    lengths = (prompts != PADDING).sum(1)
    groups = {n: (lengths == n).nonzero()[:, 0] for n in sorted(set(lengths.tolist()))}
    results = [
        function(prompts[rows, -length:], *(other[rows] for other in others))
        for length, rows in groups.items()
    ]
    order = torch.cat(list(groups.values())).argsort()
    return tuple(torch.cat(outputs)[order] for outputs in zip(*results, strict=True))


def prompts_and_responses(batch: TensorDict) -> tuple[Tensor, Tensor]:
    """Both as tokens, without the columns that are padding in every row."""
    prompts, responses = batch["observation"].flatten(1), batch["action"]
    width = int((prompts != PADDING).sum(1).max())
    steps = max(1, int((responses != PADDING).any(0).sum()))
    return prompts[:, -width:], responses[:, :steps]


def per_step(values: Tensor, batch: TensorDict) -> Tensor:
    """``[B, n]``, one for each token of the responses, as ``[B, T]`` with 0 on padding."""
    padded = pad(values, (0, batch.shape[1] - values.shape[1]))
    return torch.where(batch["action"] != PADDING, padded, 0)
