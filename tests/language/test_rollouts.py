"""Sampling and scoring, against transformers' own forward pass on one unpadded text."""

from pathlib import Path

import pytest
import torch
from helpers import collect
from tiny_language import END, PROMPTS, WORDS, save_model, small_agent, small_prompts
from transformers import AutoModelForCausalLM, pipeline

from ppo_lightning import GAE, ClassifierReward, NormalizeScores, PPOWarning, ReferenceKL
from ppo_lightning.errors import ContractError, SettingError
from ppo_lightning.language.prompts import Prompt


def unpadded(tokens):
    return tokens[tokens >= 0].tolist()


@torch.no_grad()
def next_tokens(model, tokens, temperature=1.0):
    return (model(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_padding_and_temperature_leave_sampled_and_scored_probabilities_equal(kind, temperature):
    folder = save_model(kind=kind)
    agent = small_agent(folder, temperature=temperature, responses_per_pass=3)
    batch = collect(small_prompts(), agent)
    with torch.no_grad():
        batch = agent.score(agent.annotate(batch))
    plain = AutoModelForCausalLM.from_pretrained(folder)
    assert {len(unpadded(row)) for row in batch["observation"]} == {1, 3, 5}
    for row in batch:
        prompt, response = unpadded(row["observation"]), unpadded(row["action"])
        expected = next_tokens(plain, prompt + response, temperature)[len(prompt) - 1 : -1]
        chosen = expected[range(len(response)), response]
        for key in ("old_log_prob", "log_prob", "reference_log_prob"):
            torch.testing.assert_close(row[key][row["valid"]], chosen)
        entropy = torch.distributions.Categorical(logits=expected).entropy()
        torch.testing.assert_close(row["entropy"][row["valid"]], entropy)
    penalty = ReferenceKL()
    penalty(batch, 1.0)
    assert penalty.metrics()["per_response"] == pytest.approx(0, abs=1e-5)


def test_saved_generation_settings_do_not_change_what_is_sampled():
    folder = save_model(do_sample=True, top_k=1, min_new_tokens=3, repetition_penalty=5.0)
    Path("prompts.txt").write_text("so")
    batch = collect(small_prompts(num_envs=4000, rollout_steps=1), small_agent(folder))
    shares = batch["action"][:, 0].bincount(minlength=len(WORDS)) / 4000
    expected = next_tokens(AutoModelForCausalLM.from_pretrained(folder), [WORDS.index("so")])
    torch.testing.assert_close(shares, expected[0].exp(), atol=0.03, rtol=0)
    assert shares[END] > 0.03


def test_the_score_returns_to_the_word_and_the_end_and_padding_counts_nowhere():
    agent = small_agent()
    data = small_prompts(reward=lambda prompt, response: 1.0, num_envs=200, rollout_steps=3)
    with torch.no_grad():
        batch = GAE(1.0, 1.0)(agent.annotate(collect(data, agent)))
    word_then_end = batch[batch["action"][:, 1] == END][0]
    assert word_then_end["valid"].tolist() == [True, True, False]
    assert word_then_end["value_target"].tolist() == [1, 1, 0]
    assert word_then_end["episode_length"].tolist() == [0, 2, 0]
    empty = batch[batch["action"][:, 0] == END][0]
    assert (empty["valid"].tolist(), empty["reward"].tolist()) == ([True, False, False], [1, 0, 0])


def test_a_cut_response_is_scored_as_it_stands_less_the_penalty():
    agent = small_agent()
    data = small_prompts(reward=lambda prompt, response: 1, num_envs=32, unfinished_penalty=0.25)
    batch = collect(data, agent)
    ended = (batch["action"] == END).any(1)
    assert 0 < ended.sum() < 32 and batch["terminated"][:, -1].all()
    assert batch["reward"].sum(1).tolist() == [1 if end else 0.75 for end in ended]


def test_the_chat_template_is_applied_unless_switched_off():
    folder = save_model(chat_template="the {{ messages[-1].content }} was")
    Path("prompts.txt").write_text("film")
    for switch, words in ((True, "the film was"), (False, "film")):
        batch = collect(small_prompts(), small_agent(folder, chat_template=switch))
        assert unpadded(batch["observation"][0]) == [WORDS.index(word) for word in words.split()]


def test_a_prompt_too_long_for_the_model_is_named_by_its_line():
    agent = small_agent()
    Path("prompts.txt").write_text("so\n\n" + "so " * 13)
    with pytest.raises(SettingError, match=r"line 3: 13 tokens of prompt and 4 of response.* 16 "):
        collect(small_prompts(), agent)


def test_a_reward_function_gets_the_columns_that_it_names():
    agent = small_agent()
    Path("sums.csv").write_text("prompt,answer,note\nso,3,x\nthe film,5,y\n")
    data = small_prompts(reward=lambda prompt, response, answer: float(answer), prompts="sums.csv")
    batch = collect(data, agent)
    assert {(len(unpadded(r["observation"])), float(r["reward"].sum())) for r in batch} == {
        (1, 3),
        (2, 5),
    }
    with pytest.raises(SettingError, match=r"prompts\.txt, line 1.*answer"):
        collect(small_prompts(reward=lambda prompt, response, answer: 0), agent=small_agent())


@pytest.mark.parametrize("value", [None, "high", float("nan")])
def test_a_reward_that_is_no_number_is_refused(value):
    with pytest.raises(ContractError, match=r"finite number.*line \d"):
        collect(agent=small_agent(), data=small_prompts(reward=lambda prompt, response: value))


def test_a_classifier_scores_as_the_transformers_pipeline_does():
    folder = save_model(labels=["NEGATIVE", "NEUTRAL", "POSITIVE"])
    prompts, responses = list(map(Prompt, PROMPTS)), [" good", "", " bad bad film"]
    classify = pipeline("text-classification", folder, top_k=None, device="cpu")
    expected = [
        next(row["score"] for row in classify([p + r])[0] if row["label"] == "POSITIVE")
        for p, r in zip(PROMPTS, responses, strict=True)
    ]
    assert ClassifierReward(folder, "positive")(prompts, responses) == pytest.approx(expected, 1e-4)
    with pytest.raises(SettingError, match="use one of"):
        ClassifierReward(folder, "happy")(prompts, responses)
    with pytest.raises(SettingError, match="is not a trained"):
        ClassifierReward(save_model("causal"), "label_0")(prompts, responses)


def two_responses():
    batch = collect(agent=small_agent(), data=small_prompts(num_envs=2, rollout_steps=2))
    return batch.update(
        {
            "valid": torch.tensor([[True, True], [True, False]]),
            "episode_length": torch.tensor([[0, 2], [1, 0]]),
            "reward": torch.tensor([[0.0, 1], [5, 0]]),
            "episode_return": torch.tensor([[0.0, 1], [5, 0]]),
            "old_log_prob": torch.tensor([[-1.0, -1], [-1, -1]]),
            "reference_log_prob": torch.tensor([[-2.0, -3], [-4, -9]]),
        }
    )


@pytest.mark.parametrize(
    ("target", "adapted"), [(None, 0.5), (1, 0.51), (30, 0.49), (2.75, 0.5045)]
)
def test_each_token_pays_for_its_kl_and_the_price_adapts(target, adapted):
    penalty = ReferenceKL(0.5, target)
    assert penalty(two_responses(), 1.0)["reward"].tolist() == [[-0.5, 0], [3.5, 0]]
    assert penalty.metrics() == pytest.approx(
        {"per_response": 3, "per_token": 2, "coefficient": 0.5}
    )
    penalty.adapt({})
    assert float(penalty.coefficient) == pytest.approx(adapted, abs=1e-4)


@pytest.mark.parametrize("order", [1, -1])
def test_scores_are_normalised_and_clipped_apart_from_the_penalty(order):
    batch = two_responses()
    for transform in [NormalizeScores(limit=0.75), ReferenceKL(0.5)][::order]:
        batch = transform(batch, 1.0)
    torch.testing.assert_close(batch["reward"], torch.tensor([[-0.5, -1.75], [-0.75, 0]]))


@pytest.mark.parametrize("kind", ["gpt2", "mamba"])
def test_a_response_ends_with_the_token_that_completes_a_stop_string(kind):
    agent = small_agent(save_model(kind=kind), stop=["od ba", "film"])
    data = small_prompts(num_envs=300, rollout_steps=5, prompts=["the film was good"])
    batch, stops = collect(data, agent), set()
    for row in batch:
        words = [WORDS[token] for token in unpadded(row["action"])]
        text, before = " ".join(words), " ".join(words[:-1])
        assert "good bad" not in before and "film" not in before
        ending = next((end for end in ("good bad", "film", "<end>") if text.endswith(end)), None)
        assert ending or len(words) == 5
        assert row["info"]["finished"].sum() == (ending is not None)
        stops.add(ending)
    assert stops == {"good bad", "film", "<end>", None}


def test_long_prompts_are_skipped_or_cut_on_request_with_a_count():
    agent = small_agent(save_model(chat_template="the {{ messages[-1].content }} was"))
    prompts = ["film", "bad " * 20 + "good so"]

    def read(**settings):
        batch = collect(small_prompts(prompts=prompts, **settings), agent)
        return {" ".join(WORDS[t] for t in unpadded(row)) for row in batch["observation"]}

    with pytest.warns(PPOWarning, match=r"Skipped 1 of 2 prompts .* 12 tokens.* prompts\[1\]"):
        assert read(long_prompts="skip") == {"the film was"}
    with pytest.warns(PPOWarning, match="Cut 1 of 2"):
        cut = read(long_prompts="cut", max_prompt_tokens=5)
    assert cut == {"the film was", "the bad good so was"}
    for choice, message in {
        "refuse": "more than max_prompt_tokens=2",
        "skip": "every prompt is longer",
        "cut": "its template and earlier messages take 2",
    }.items():
        with pytest.raises(SettingError, match=message):
            read(long_prompts=choice, max_prompt_tokens=2)
