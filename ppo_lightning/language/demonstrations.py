"""Prompts with written responses, for ``Cloning``."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from ppo_lightning.errors import SettingError
from ppo_lightning.imitation.recordings import Recordings
from ppo_lightning.language.fitting import require_known_tokens
from ppo_lightning.language.prompt_files import read_rows
from ppo_lightning.language.prompts import Prompt, as_prompt, is_blank
from ppo_lightning.language.text_model import TextModel
from ppo_lightning.language.tokens import PADDING, fold, pad_left, prompts_and_responses


class RecordedResponses(Recordings):
    """Each row of a rollout is given one whole response. Every recorded token counts alike."""

    def __init__(self, sources: Sequence[str], model: TextModel) -> None:
        self.model = model
        self.prompts: list[list[int]] = []
        self.responses: list[list[int]] = []
        for source in sources:
            for prompt, text in read_responses(Path(source).expanduser(), model.chat):
                response = model.encode_response(prompt, text)
                tokens = model.tokenize(prompt) + response
                _require_room(model, prompt, len(tokens))
                require_known_tokens(model, [(prompt, tokens)])
                self.prompts.append(tokens[: -len(response)])
                self.responses.append(response)
        if not self.responses:
            raise SettingError(f"{list(sources)} holds no response; give at least one")
        self.mean_length = len(self) / len(self.responses)

    def __len__(self) -> int:
        return sum(map(len, self.responses))

    def contents(self) -> Iterable[Tensor]:
        pairs = zip(self.prompts, self.responses, strict=True)
        return (torch.tensor([*prompt, PADDING, *response, PADDING]) for prompt, response in pairs)

    def draw(self, rows: int, length: int, local_state: dict[str, Tensor]) -> TensorDict:
        """A response may be longer than the rollout, so it is folded as its prompt is."""
        prompts, responses = self._pick(rows)
        responses = pad(responses, (0, -responses.shape[1] % length), value=PADDING)
        drawn = {"observation": fold(prompts, length), "action": responses.view(rows, length, -1)}
        return TensorDict(drawn, [rows, length])

    def log_prob(self, drawn: TensorDict) -> Tensor:
        texts = TensorDict({key: each.flatten(1) for key, each in drawn.items()}, drawn.shape[:1])
        prompts, responses = prompts_and_responses(texts)
        log_prob = torch.where(responses != PADDING, self.model.score(prompts, responses)[0], 0)
        # The rollout's own valid steps will weigh these, so each step has its whole row's.
        return (log_prob.sum(1, keepdim=True) / self.mean_length).expand(drawn.shape)

    def as_rollout(self, steps: int, length: int, local_state: dict[str, Tensor]) -> TensorDict:
        prompts, responses = self._pick(max(1, round(steps / self.mean_length)))
        rollout = {
            "observation": fold(prompts, responses.shape[1]),
            "action": responses,
            "valid": responses != PADDING,
            "old_log_prob": torch.zeros_like(responses, dtype=torch.float32),
        }
        return TensorDict(rollout, responses.shape)

    def _pick(self, count: int) -> tuple[Tensor, Tensor]:
        picked, device = (
            torch.randint(len(self.prompts), [count]).tolist(),
            self.model.network.device,
        )
        prompts = pad_left([self.prompts[at] for at in picked])
        rows = [torch.tensor(self.responses[at]) for at in picked]
        responses = pad_sequence(rows, batch_first=True, padding_value=PADDING)
        return prompts.to(device), responses.to(device)


def read_responses(path: Path, chat: bool) -> Iterator[tuple[Prompt, str]]:
    kind = path.suffix.lower()
    if kind not in (".jsonl", ".csv"):
        raise SettingError(
            f"a language model clones prompts and responses, which {path} cannot hold; give a "
            ".jsonl or a .csv file"
        )
    for line, row in read_rows(path):
        place = f"{path}, line {line}"
        asked, response = _split(row)
        if not isinstance(response, str) or is_blank(response):
            raise SettingError(
                f"{place} has no response; give its text as 'response', or end 'messages' with "
                "the assistant's turn"
            )
        # A cell has lost its outer spaces, and with no template nothing else parts the two.
        space = " " if kind == ".csv" and not chat else ""
        yield as_prompt(asked, place), space + response


def _split(row: Any) -> tuple[Any, Any]:
    """What was asked, and the response if there is one."""
    columns = row if isinstance(row, Mapping) else {"messages": row}
    for key in ("response", "completion"):
        if key in columns:
            return row, columns[key]
    match columns.get("messages"):
        case [*asked, {"role": "assistant", "content": response}]:
            return asked, response
    return row, None


def _require_room(model: TextModel, prompt: Prompt, length: int) -> None:
    if model.context and length > model.context:
        raise SettingError(
            f"{prompt.place}: {length:,} tokens of prompt and response do not fit the "
            f"{model.context:,} that '{model.name}' can read; shorten or remove this row"
        )
