"""Trying a model at a run's own lengths, against its plain forward pass on unpadded texts."""

from typing import Any

import torch
from torch import Tensor

from ppo_lightning.errors import SettingError
from ppo_lightning.language import logits, trunk
from ppo_lightning.language.text_model import TextModel
from ppo_lightning.language.tokens import PADDING, pad_left

TOKENS_TO_TRY = 4
#: What rounding explains, with all of float32's digits and with fewer: a share of the features'
#: length, and a mean difference in log-probability.
FEATURES_TOLERANCE = {True: 3e-4, False: 0.1}
LOG_PROB_TOLERANCE = {True: 0.01, False: 0.5}


def trial_prompts(shortest: list[int], longest: list[int], steps: int) -> tuple[Tensor, int]:
    """Prompts of three lengths, and the steps that take the last to the run's greatest length."""
    tried = min(steps, TOKENS_TO_TRY)
    grown = (longest * steps)[-(len(longest) + steps - tried) :]
    middling = grown[: (len(shortest) + len(grown)) // 2]
    other = [*shortest[:-1], abs(shortest[-1] - 1)]  # a model may mix up rows of one length
    return pad_left([other, shortest, middling, grown]), tried


def ignores_padding(layers: Any, prompts: Tensor, steps: int) -> bool:
    """Some architectures read padding as text, or count it among the positions."""
    responses = torch.arange(1, steps, device=prompts.device).expand(len(prompts), -1)
    texts = torch.cat([prompts, responses], 1)
    tolerance = FEATURES_TOLERANCE[_has_all_digits(layers)]
    for text, padded in zip(texts[1:-1], trunk.run(layers, texts)[0][1:-1].float(), strict=True):
        real = text != PADDING
        alone = trunk.run(layers, text[None, real])[0][0].float()
        if not (padded[real] - alone).norm() <= tolerance * alone.norm():
            return False
    return True


def require_agreement(model: TextModel, prompts: Tensor, steps: int) -> None:
    """Tokens must be sampled and scored with the probabilities that the model itself gives them."""
    generator = torch.Generator(prompts.device).manual_seed(0)
    responses, sampled = model.generate(prompts, steps, generator)
    scored, _, _ = model.score(prompts, responses)
    plain = [_plain_log_probs(model, *pair) for pair in zip(prompts, responses, strict=True)]
    for verb, found in (("sampled", sampled), ("scored", scored)):
        difference = float((found[responses != PADDING] - torch.cat(plain)).abs().mean())
        if difference > LOG_PROB_TOLERANCE[_has_all_digits(model.network)]:
            raise SettingError(
                f"'{model.name}' gives tokens that are {verb} in a batch other log-probabilities "
                f"than it gives each text alone (by {difference:.2g} on average), so it cannot be "
                "trained. Choose a causal model of another architecture"
            )


def _plain_log_probs(model: TextModel, prompt: Tensor, response: Tensor) -> Tensor:
    prompt, response = prompt[prompt != PADDING], response[response != PADDING]
    text = torch.cat([prompt, response[:-1]])[None]
    output = trunk.call(
        model.network, input_ids=text, logits_to_keep=len(response), use_cache=False
    )
    log_probs = logits.log_probs_of(output.logits[0, -len(response) :], model.temperature)
    return log_probs.gather(1, response[:, None])[:, 0]


def _has_all_digits(network: Any) -> bool:
    shortened = torch.backends.cuda.matmul.fp32_precision == "tf32"
    return not shortened and all(each.dtype == torch.float32 for each in network.parameters())
