"""Another language model, asked about the student's own tokens, for ``Distillation``."""

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents.loading import load_agent
from ppo_lightning.agents.passes import in_micro_batches
from ppo_lightning.errors import SettingError
from ppo_lightning.imitation.teacher import Teacher
from ppo_lightning.language import agreement, pretrained, weights
from ppo_lightning.language.text_model import TextModel
from ppo_lightning.language.tokens import PADDING, per_step, prompts_and_responses, texts_of
from ppo_lightning.storage import names
from ppo_lightning.storage.inputs import located


class TokenTeacher(Teacher):
    """``loss = ratio * (exp(d) - d - 1)``, where ``d = teacher's log_prob - log_prob``

    Over the tokens that the student drew, its mean is KL(student, teacher) and its gradient is
    that KL's. The exact KL would keep a whole vocabulary's probabilities for each token.
    """

    def __init__(self, model: TextModel, student: TextModel, responses_per_pass: int) -> None:
        if model.tokenizer.get_vocab() != student.tokenizer.get_vocab():
            raise SettingError(
                f"the teacher '{model.name}' has another vocabulary than '{student.name}'; choose "
                "one with the same tokenizer, or give its responses to Cloning"
            )
        self.model = model.requires_grad_(False).eval().to(student.network.device)
        self.responses_per_pass = responses_per_pass

    def contents(self) -> Iterable[Tensor]:
        return [torch.tensor(list(weights.digest(self.model.parameters()).encode()))]

    def targets(self, batch: TensorDict, local_state: dict[str, Tensor]) -> Tensor:
        def log_prob(rows: TensorDict) -> Tensor:
            return per_step(self.model.score(*texts_of(rows))[0], rows)

        self._try(*prompts_and_responses(batch))
        return in_micro_batches(log_prob, batch, self.responses_per_pass * batch.shape[1])

    def terms(self, minibatch: TensorDict, targets: Any) -> dict[str, Tensor]:
        gap = targets - minibatch["log_prob"]
        # Multiplied out, so that ratio * exp(d), which may be huge, has no gradient to cancel.
        constant = (targets - minibatch["old_log_prob"]).exp()
        kl = constant - minibatch["log_ratio"].exp() * (gap + 1)
        return {"loss": kl, "kl": kl}

    def _try(self, prompts: Tensor, responses: Tensor) -> None:
        """Refuse texts that it cannot read, and find out whether it reads padding."""
        # In conversations, the longest prompt may have been followed by the least.
        longest = int((torch.cat([prompts, responses], 1) != PADDING).sum(1).max())
        model, steps = self.model, longest - prompts.shape[1]
        if model.context and longest > model.context:
            raise SettingError(
                f"the teacher '{model.name}' reads {model.context:,} tokens, and these texts have "
                f"up to {longest:,}; lower rollout_steps or max_prompt_tokens"
            )
        if responses.max() >= model.vocabulary:
            raise SettingError(
                f"the student drew token {int(responses.max()):,}, and the teacher '{model.name}' "
                f"has only {model.vocabulary:,}; save it with resized embeddings"
            )
        rows = sorted(([t for t in row if t != PADDING] for row in prompts.tolist()), key=len)
        model.require_one_scale(len(rows[0]), len(rows[-1]), steps)
        trial, tried = agreement.trial_prompts(rows[0], rows[-1], steps)
        trunk = pretrained.trunk_of(model.network)
        model.pads = agreement.ignores_padding(trunk, trial.to(prompts.device), tried)


def model_of_run(source: str) -> TextModel | None:
    """The policy of a run or a checkpoint. None if ``source`` is neither, and so names a model."""
    path = located(source)
    if not (path.is_file() or path.suffix == ".ckpt" or names.last_checkpoint(path).is_file()):
        return None
    agent, _ = load_agent(source)
    model = getattr(agent, "policy", None)
    if not isinstance(model, TextModel):
        raise SettingError(
            f"the teacher {source} is a {type(agent).__name__}, which cannot read tokens; name a "
            "language model, or a run of one"
        )
    return model
