"""Drawing responses, a token at a time."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from ppo_lightning.errors import DivergedError
from ppo_lightning.language import pretrained, trunk
from ppo_lightning.language.logits import log_probs_of
from ppo_lightning.language.sharing import stages
from ppo_lightning.language.tokens import PADDING, model_inputs


class Drafts:
    """``[B, steps]`` tokens and their log-probabilities, filled in as a model gives logits."""

    def __init__(
        self,
        prompts: Tensor,
        steps: int,
        temperature: float,
        generator: torch.Generator | None,
        has_ended: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        self.prompts = prompts
        self.temperature = temperature
        self.generator = generator
        self.has_ended = has_ended
        self.tokens = prompts.new_full((len(prompts), steps), PADDING)
        self.log_probs = torch.zeros(self.tokens.shape, device=prompts.device)
        #: The rows that go on.
        self.rows = torch.arange(len(prompts), device=prompts.device)
        self.length = 0

    @property
    def complete(self) -> bool:
        return len(self.rows) == 0 or self.length == self.tokens.shape[1]

    def latest(self) -> Tensor:
        """The last token of each row that goes on."""
        return self.tokens[self.rows, self.length - 1 : self.length]

    def draw(self, logits: Tensor) -> Tensor:
        """Add a token to each of ``rows``, and return the places among them of those that go on."""
        log_probs = log_probs_of(logits, self.temperature)
        if log_probs.isnan().any():
            raise DivergedError("the model's logits became NaN; try a lower learning rate")
        if self.generator is None:
            token = log_probs.argmax(-1, keepdim=True)
        else:
            token = self._sample(log_probs)
        self.tokens[self.rows, self.length] = token[:, 0]
        self.log_probs[self.rows, self.length] = log_probs.gather(-1, token)[:, 0]
        self.length += 1
        ended = self.has_ended(self.prompts[self.rows], self.tokens[self.rows, : self.length])
        going_on = ended.logical_not().nonzero()[:, 0]
        self.rows = self.rows[going_on]
        return going_on

    def _sample(self, log_probs: Tensor) -> Tensor:
        """One uniform number for each row; ``torch.multinomial`` draws one for each token."""
        device = log_probs.device
        dtype = torch.float32 if device.type == "mps" else torch.float64  # MPS has no float64
        cumulative = log_probs.exp().cumsum(-1, dtype=dtype)
        # For finished rows too, so that a row's numbers do not depend on when the others end.
        uniform = torch.rand(
            len(self.prompts), 1, generator=self.generator, dtype=dtype, device=device
        )
        return torch.searchsorted(cumulative, (1 - uniform[self.rows]) * cumulative[:, -1:])


def generate_sharing_prompts(network: Any, drafts: Drafts) -> None:
    """The model reads each different text once: rows share it until their tokens differ."""
    prompts = drafts.prompts
    prefixes = trunk.PrefixCache(network, len(prompts), prompts.device)
    for start, end in pairwise([0, *stages(prompts, prompts.shape[1])]):
        output = prefixes.read(prompts[:, start:end], logits_to_keep=1)
    while True:
        prefixes.keep(drafts.draw(output.logits[prefixes.text_of, -1]))
        if drafts.complete:
            return
        output = prefixes.read(drafts.latest())


def generate_with_transformers(network: Any, drafts: Drafts) -> None:
    """For any architecture: transformers keeps its state, and takes the tokens that we draw."""

    def choose(_: Tensor, logits: Tensor) -> Tensor:
        if not drafts.complete:
            drafts.draw(logits[drafts.rows])
        token = drafts.tokens[:, drafts.length - 1, None].clamp(min=0)
        return torch.zeros_like(logits).scatter_(-1, token, 1)

    def stop(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
        return torch.full((len(tokens),), drafts.complete, device=tokens.device)

    transformers, inputs = pretrained.library("transformers"), model_inputs(drafts.prompts)
    network.generate(
        inputs["input_ids"],
        attention_mask=inputs["attention_mask"],
        logits_processor=transformers.LogitsProcessorList([choose]),
        stopping_criteria=transformers.StoppingCriteriaList([stop]),
        max_new_tokens=drafts.tokens.shape[1],
        do_sample=False,
        use_cache=True,
    )
