"""A random chat model that spells in letters, a script for it to follow, and partners for it."""

import string
from pathlib import Path

import gymnasium as gym
import torch
import transformers
from helpers import ROOT
from tiny_language import ARCHITECTURES, WORDS, save_model
from tokenizers import Tokenizer, decoders, models

from ppo_lightning import DialogueRollouts
from ppo_lightning.language.generating import Sampler

START, END = "<|im_start|>", "<|im_end|>"
#: "ab" is one token, so a text that was drawn as "a" and "b" would come back as another.
LETTERS = [END, START, *string.printable, "ab"]
TOKENIZER_SETTINGS = {}
TOOLS = (ROOT / "configs/prompts/tools.jinja").read_text()
#: As Qwen3's does, it drops the reasoning of earlier turns.
FORGETFUL = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] + ':' + m.content.split('</think>')[-1] }}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)


def save_chat_model(template=FORGETFUL, kind="llama", context=2048):
    torch.manual_seed(0)
    sizes = ARCHITECTURES[kind] | {"max_position_embeddings": context}
    ids = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=len(LETTERS), initializer_range=0.2, **ids, **sizes
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("chat")
    letters = Tokenizer(models.BPE({each: at for at, each in enumerate(LETTERS)}, [("a", "b")]))
    letters.decoder = decoders.Fuse()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=letters,
        eos_token=END,
        extra_special_tokens=[START],
        chat_template=template,
        **TOKENIZER_SETTINGS,
    ).save_pretrained("chat")
    return str(Path("chat").resolve())


def follow_script(monkeypatch, *scripts):
    """Row ``i`` says the messages of ``scripts[i]``, letter by letter, at the model's own odds."""
    rows = [[at for text in each for at in [*map(LETTERS.index, text), 0]] for each in scripts]

    def choose(sampler, texts, log_probs):
        places = zip(texts.tolist(), sampler.chosen[texts].tolist(), strict=True)
        sampler.chosen[texts] += 1
        own = ((rows[text % len(rows)], place) for text, place in places)
        return torch.tensor([[row[place % len(row)]] for row, place in own])

    monkeypatch.setattr(Sampler, "choose", choose)


def spelled(tokens):
    return "".join(LETTERS[token] for token in tokens if token >= 0)


class Echo(gym.Env):
    """Says each message twice, and pays its length. ``ending`` is how it stops after ``turns``."""

    def __init__(self, turns=3, ending="terminated"):
        self.turns, self.ending = turns, ending

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.heard = []
        return "go", {}

    def step(self, action):
        self.heard.append(action)
        ends = [len(self.heard) == self.turns and self.ending == e for e in ("terminated", "cut")]
        return action * 2, len(action), *ends, {"cost": 1.0, "heard": len(self.heard)}


class Moods(gym.Env):
    """For the model of eight words: it pays for saying what it has just said, or the opposite."""

    def __init__(self, wanted=("good", "bad")):
        self.wanted = wanted

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(2, 4))
        return self._ask(), {}

    def step(self, action):
        reward, self.left = float(action.split()[:1] == [self.answer]), self.left - 1
        return self._ask(), reward, self.left == 0, False, {"cost": 1 - reward, "lane": self.left}

    def _ask(self):
        mood = int(self.np_random.integers(2))
        self.answer = self.wanted[mood]
        return ("the film", "so")[mood]


def small_dialogues(env=Moods, **settings):
    settings = {"num_envs": 8, "rollout_steps": 4, "max_turn_tokens": 2} | settings
    return DialogueRollouts(env, **settings)


def praise():
    """A tool for the model of eight words."""
    return "good"


def save_calling_model(folder="tiny", kind="gpt2"):
    """Three of its eight words are whole calls, so it makes them at random. One names no tool."""
    calls = ['{"name":"praise"}', '{"name":"praise","arguments":{}}', '{"name":"blame"}']
    template = (
        "{{ 'so ' if tools }}{% for m in messages %}{{ m.content }} "
        "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
        "{{ '<end> ' if m.role == 'assistant' }}{% endfor %}"
    )
    words = [*WORDS[:5], *(f"<call>{each}</call>" for each in calls)]
    return save_model(folder, kind, template, words=words)
