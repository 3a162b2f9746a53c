"""What a response is worth: by a Hugging Face model, or by the user's own function."""

import inspect
from abc import abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any, Literal

import torch

from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.language import columns, pretrained, weights
from ppo_lightning.language.prompts import Prompt, is_blank
from ppo_lightning.language.reward_checks import failure
from ppo_lightning.runtime.recorded import Recorded
from ppo_lightning.storage import digests
from ppo_lightning.storage.recipes import import_object

Scores = Sequence[float | None]


class Reward(metaclass=Recorded):
    """Scores a batch of responses. For one at a time, a plain function will do."""

    @abstractmethod
    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> Scores:
        """One finite number for each response, or None to decline it."""

    def prepare(self, prompts: Sequence[Prompt], device: torch.device) -> None:
        """Called before any response exists, with the prompts that will be used."""

    def source_digests(self) -> dict[str, str]:
        """A digest of each thing that it reads from outside, by name, for a resume to compare."""
        return {}


class ClassifierReward(Reward):
    """A Hugging Face text classifier or reward model.

    Args:
        model: Its name on the Hugging Face Hub, or a folder.
        label: The class to reward. A model with one output needs none, and gives that output.
        output: The label's ``probability``, or its ``log_odds``, which do not level off near 1.
        include_prompt: Score the prompt and response together, by the model's chat template if it
            has one. Otherwise the response alone.
        batch_size: Texts that go through the model at once.
    """

    def __init__(
        self,
        model: str,
        label: str | None = None,
        output: Literal["probability", "log_odds"] = "probability",
        include_prompt: bool = True,
        batch_size: int = 32,
    ) -> None:
        require_range("batch_size", batch_size, 1)
        self.name = str(model)
        self.label = label
        self.output = output
        self.include_prompt = include_prompt
        self.batch_size = batch_size

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = pretrained.load_tokenizer(self.name)
        # Of a text that is too long, the prompt's start goes, and the response stays.
        tokenizer.truncation_side, tokenizer.padding_side = "left", "right"
        return tokenizer

    @cached_property
    def network(self) -> Any:
        return pretrained.load_model("AutoModelForSequenceClassification", self.name)

    @cached_property
    def index(self) -> int | None:
        labels = {name.lower(): at for at, name in self.network.config.id2label.items()}
        if len(labels) == 1 and self.label is None:
            return None
        if len(labels) == 1 or (self.label or "").lower() not in labels:
            wanted = "null" if len(labels) == 1 else f"one of {list(labels)}"
            raise SettingError(f"label={self.label} does not fit '{self.name}'; use {wanted}")
        return int(labels[str(self.label).lower()])

    def prepare(self, prompts: Sequence[Prompt], device: torch.device) -> None:
        self.network.to(device)
        self(prompts[:1], [""])

    def source_digests(self) -> dict[str, str]:
        return {"the reward model": self._digest}

    @cached_property
    def _digest(self) -> str:
        reading = [self.tokenizer.get_vocab(), self.tokenizer.chat_template]
        return digests.of_records([weights.digest(self.network.parameters()), *reading])

    @torch.no_grad()
    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> list[float]:
        chat = self.include_prompt and self.tokenizer.chat_template is not None
        texts = [self._text(*pair, chat) for pair in zip(prompts, responses, strict=True)]
        pads = self.network.config.get_text_config().pad_token_id
        size = self.batch_size if pads is not None and pads == self.tokenizer.pad_token_id else 1
        limit = pretrained.context_length(self.network) or 2**31
        logits = []
        for start in range(0, len(texts), size):
            inputs = self.tokenizer(
                texts[start : start + size],
                padding=size > 1,
                truncation=True,
                max_length=min(limit, self.tokenizer.model_max_length),
                add_special_tokens=not chat,
                return_tensors="pt",
            )
            logits.append(self.network(**inputs.to(self.network.device)).logits.float())
        return self._scores(torch.cat(logits)).tolist()

    def _text(self, prompt: Prompt, response: str, chat: bool) -> str:
        if chat:
            said = [*prompt.asked, {"role": "assistant", "content": prompt.begun + response}]
            return str(self.tokenizer.apply_chat_template(said, tokenize=False))
        if not self.include_prompt:
            text = response
        elif isinstance(prompt.content, str):
            text = prompt.content + response
        else:
            turns = [message["content"] for message in prompt.asked]
            text = "\n\n".join([*turns, prompt.begun + response])
        # A model that adds no special token cannot read an empty text.
        return text if text.strip() else self.tokenizer.eos_token or text

    def _scores(self, logits: torch.Tensor) -> torch.Tensor:
        if self.index is None:
            return logits[:, 0]
        others = logits.index_fill(1, torch.tensor(self.index).to(logits.device), -torch.inf)
        independent = self.network.config.problem_type == "multi_label_classification"
        log_odds = logits[:, self.index] - (0 if independent else others.logsumexp(1))
        return log_odds.sigmoid() if self.output == "probability" else log_odds


class FunctionReward(Reward):
    """A plain function, which also gets each other column of the prompts that it names.

    Args:
        function: It, or its path. With ``prompt`` and ``response`` it scores one response. With
            ``prompts`` and ``responses`` it scores all, and each argument is a list.
        workers: Threads that call a function of one response side by side. They help where it
            waits, as for a server or a subprocess.
    """

    def __init__(self, function: str | Callable[..., Any], workers: int = 1) -> None:
        require_range("workers", workers, 1)
        self.function = import_object(function) if isinstance(function, str) else function
        self.name = getattr(self.function, "__name__", type(self.function).__name__)
        self.workers = workers
        try:
            self.signature = inspect.signature(self.function)
            named = self.signature.parameters
            self.takes_batch = "responses" in named and "response" not in named
            self.texts = ("prompts", "responses") if self.takes_batch else ("prompt", "response")
            self.signature.bind_partial(**dict.fromkeys(self.texts))
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"the reward {self.name} must be a function of arguments prompt and response, or "
                "of prompts and responses"
            ) from error
        if self.takes_batch and workers > 1:
            raise SettingError(f"{self.name} scores a whole batch in one call; leave out workers")
        self.takes_all = any(p.kind is p.VAR_KEYWORD for p in named.values())

    def prepare(self, prompts: Sequence[Prompt], device: torch.device) -> None:
        named = [name for name in self.signature.parameters if name not in self.texts]
        blank: dict[str, list[Prompt]] = {}
        whole = []
        for prompt in prompts:
            arguments = self._arguments_for(prompt, "")
            try:
                self.signature.bind(**arguments)
            except TypeError as error:
                raise SettingError(
                    f"{prompt.place}: {self.name} is {error}; add a column of that name, or give "
                    "the argument a default"
                ) from error
            empty = [name for name in named if name in arguments and is_blank(arguments[name])]
            for name in empty:
                blank.setdefault(name, []).append(prompt)
            if not empty:
                whole.append(prompt)
        if self.function in columns.TRIED_ON_EVERY_PROMPT:
            columns.require_usable(self.name, self, prompts)
        for name, lacking in blank.items():
            columns.report_blanks(self.name, self, name, lacking, whole)

    def __call__(self, prompts: Sequence[Prompt], responses: Sequence[str]) -> Scores:
        if self.takes_batch:
            rows = list(map(self._arguments_for, prompts, responses))
            names = dict.fromkeys(name for row in rows for name in row)
            return self.function(**{name: [row.get(name) for row in rows] for name in names})
        if self.workers == 1:
            return list(map(self._score_one, prompts, responses))
        with ThreadPoolExecutor(self.workers) as threads:
            return list(threads.map(self._score_one, prompts, responses))

    def _score_one(self, prompt: Prompt, response: str) -> float | None:
        try:
            return self.function(**self._arguments_for(prompt, response))
        except Exception as error:
            raise failure(self.name, error, prompt, response) from error

    def _arguments_for(self, prompt: Prompt, response: str) -> dict[str, Any]:
        named = self.signature.parameters
        # A spreadsheet's header may read "Answer".
        cells = {str(k).lower(): v for k, v in prompt.columns.items() if str(k).lower() in named}
        cells |= {k: v for k, v in prompt.columns.items() if self.takes_all or k in named}
        return cells | dict(zip(self.texts, (prompt.text, response), strict=True))


def as_reward(reward: Reward | str | Callable[..., Any]) -> Reward:
    return reward if isinstance(reward, Reward) else FunctionReward(reward)
