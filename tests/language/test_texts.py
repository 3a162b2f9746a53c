"""The model and the reward read the text that the user meant."""

import pytest
import torch
from helpers import collect
from tiny_language import WORDS, save_model, small_agent, small_prompts
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from ppo_lightning import ClassifierReward
from ppo_lightning.errors import SettingError
from ppo_lightning.language.prompts import as_prompt

TEMPLATE = (
    "{% for turn in messages %}{{ 'the' if turn.role == 'user' else 'so' }} {{ turn.content }} "
    "<end> {% endfor %}{% if add_generation_prompt %}so{% endif %}"
)
ASKED = {"role": "user", "content": "film"}


def words(tokens):
    return " ".join(WORDS[token] for token in tokens.flatten() if token >= 0)


def test_the_reward_sees_special_tokens_but_not_the_ending():
    tokenizer = AutoTokenizer.from_pretrained(folder := save_model())
    tokenizer.add_special_tokens({"extra_special_tokens": ["good"]})
    tokenizer.save_pretrained(folder)
    seen = []
    data = small_prompts(reward=lambda prompt, response: seen.append(response) or 0, num_envs=32)
    said = [
        words(row).removesuffix("<end>") for row in collect(data, small_agent(folder))["action"]
    ]
    assert [text.split() for text in seen] == [text.split() for text in said]
    assert any("good" in text for text in seen)


def test_an_assistants_turn_that_is_marked_as_a_prefix_is_continued():
    agent, seen = small_agent(save_model(chat_template=TEMPLATE)), set()
    begun = [ASKED, {"role": "assistant", "content": "was", "prefix": True}]
    data = small_prompts(reward=lambda prompt, response: seen.add(prompt) or 0, prompts=[begun])
    assert words(collect(data, agent)["observation"][0]) == "the film <end> so was"
    assert seen == {"film"}


def test_a_prompt_that_is_in_the_chat_template_already_is_refused():
    agent = small_agent(save_model(chat_template=TEMPLATE))
    with pytest.raises(SettingError, match=r"prompts\[0\] is in the chat template already"):
        collect(small_prompts(prompts=["the film <end> so"]), agent)


def test_a_message_that_the_template_passes_over_is_refused():
    template = "{% for turn in messages if turn.role == 'user' %}{{ turn.content }}{% endfor %} so"
    agent = small_agent(save_model(chat_template=template))
    with pytest.raises(SettingError, match="leaves out the message whose role is 'User'"):
        collect(small_prompts(prompts=[[ASKED | {"role": "User"}]]), agent)


def test_a_tokenizer_opens_a_prompt_once_and_never_ends_it():
    tokenizer = AutoTokenizer.from_pretrained(folder := save_model())
    tokenizer.bos_token = "so"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "so $A <end>", special_tokens=[("so", 7), ("<end>", 0)]
    )
    tokenizer.save_pretrained(folder)
    batch = collect(small_prompts(prompts=["the film", "so the film"]), small_agent(folder))
    assert set(map(words, batch["observation"])) == {"so the film"}


def test_a_classifier_reads_a_whole_conversation_and_the_end_of_a_long_text():
    reward = ClassifierReward(save_model(kind="roberta", labels=["bad", "good"]), "good")
    turns = [ASKED, {"role": "assistant", "content": "was"}, {"role": "user", "content": "so"}]
    prompts = [turns, "film was so", "bad " * 30 + "so " * 14, "so " * 14]
    found = torch.tensor(reward(list(map(as_prompt, prompts)), [" good"] * 4))
    torch.testing.assert_close(found[::2], found[1::2])
    assert found[0] != found[2]
