import threading
from itertools import combinations
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ppo_lightning import FunctionReward, PPOWarning, Reward, WeightedRewards
from ppo_lightning.errors import ContractError, SettingError
from ppo_lightning.language.answers import last_number
from ppo_lightning.language.prompts import load_prompts
from ppo_lightning.language.summary import pass_at

PROMPTS = load_prompts([{"prompt": "one", "answer": 1}, {"prompt": "two", "Answer": 2}])
RESPONSES = ["a", "bbb"]


def scores(reward):
    return WeightedRewards({"mine": reward})(PROMPTS, RESPONSES)


def test_rewards_add_up_by_their_weights_and_one_that_declines_adds_nothing():
    rewards = {
        "long": lambda prompt, response: len(response) if prompt == "two" else None,
        "right": lambda prompts, responses, answer: torch.tensor(answer) * 10,
    }
    several = WeightedRewards(rewards, weights={"long": -0.5})
    assert several(PROMPTS, RESPONSES) == [10, 18.5]
    assert several.scores_by_name(PROMPTS, RESPONSES)[0] == {"long": None, "right": 10}
    assert scores(rewards["long"]) == [None, 3]


class Picky(Reward):
    def __call__(self, prompts, responses):
        return [1 / (len(response) - 3) for response in responses]


@pytest.mark.parametrize(
    "reward",
    [
        Picky(),
        lambda prompt, response: 1 / (len(response) - 3),
        lambda prompts, responses: (1 / (len(response) - 3) for response in responses),
        FunctionReward(lambda prompt, response: 1 / (len(response) - 3), workers=2),
    ],
)
def test_a_reward_that_raises_is_reported_with_its_line_the_prompt_and_the_response(reward):
    message = r"ZeroDivisionError.* at .*test_rewards.py:\d+ for the response 'bbb' to 'two'"
    with pytest.raises(ContractError, match=message + r" \(prompts\[1\]\)"):
        scores(reward)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ([0, float("nan")], "mine must be a finite number.* nan for the response 'bbb' to 'two'"),
        ([1e39, 0], "finite number.* 'a' to 'one'"),
        ([0, "1"], "finite number"),
        ([0], "gave 1 scores for 2 responses"),
        (0.5, "gave 0.5 for 2 responses"),
        (None, "gave None for 2 responses"),
    ],
)
def test_scores_that_cannot_be_trained_on_are_reported(given, message):
    with pytest.raises(ContractError, match=message):
        scores(lambda prompts, responses: given)


def test_slow_rewards_run_side_by_side():
    everyone = threading.Barrier(4, timeout=20)

    def slow(prompt, response, answer):
        everyone.wait()
        return answer

    rewards = {name: FunctionReward(slow, workers=2) for name in "ab"}
    assert WeightedRewards(rewards, side_by_side=True)(PROMPTS, RESPONSES) == [2, 4]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: WeightedRewards({}), "at least one"),
        (
            lambda: WeightedRewards({"a": Picky()}, {"b": 1}),
            r"names 'b'; use one of the rewards, \['a'\]",
        ),
        (lambda: WeightedRewards({"a": Picky()}, {"a": float("nan")}), "must be finite"),
        (lambda: FunctionReward(lambda prompts, responses: [], workers=2), "leave out workers"),
    ],
)
def test_bad_settings_are_refused(make, message):
    with pytest.raises(SettingError, match=message):
        make()


@pytest.mark.parametrize(
    ("response", "answer", "expected"),
    [
        ("12 + 7 = 19.", "19", 1),
        ("19 is not it; 20 is", 19, 0),
        ("119", "19", 0),
        ("19.5", "19", 0),
        ("it is $1,200.00", 1200, 1),
        ("1200", "1.2E+03", 1),
        ("1,2,3", "3", 1),
        ("3 - 8 = -5", -5, 1),
        ("10-5", "5", 1),
        ("no idea", "0", 0),
        ("it is .5", 0.5, 1),
        ("Done.5", 5, 1),
        ("it is \N{MINUS SIGN}3", -3, 1),
        ("it is \N{MINUS SIGN}3", 3, 0),
        ("1/2", 0.5, 1),
        ("1/2", 2, 0),
        ("0.5", "1/2", 1),
        ("2 1/2", 2.5, 1),
        ("1/0", 0, 0),
        (r"\boxed{-\frac{3}{4}}", -0.75, 1),
        (r"1{,}200", 1200, 1),
        ("-$5", -5, 1),
        ("2e3", 2000, 1),
    ],
)
def test_the_last_number_is_the_answer(response, answer, expected):
    assert last_number("", response, answer) == expected


def test_an_answer_that_is_no_number_is_refused():
    with pytest.raises(ValueError, match="'1,5' is not a number"):
        last_number("", "1.5", "1,5")


def prepare(function, answers):
    rows = "".join(f"p,{answer}\n" for answer in answers)
    Path("p.csv").write_text(f"prompt,answer\n{rows}")
    FunctionReward(function).prepare(load_prompts("p.csv"), torch.device("cpu"))


@pytest.mark.parametrize(
    ("function", "answer", "message"),
    [
        (last_number, "", "last_number cannot use this row"),
        (last_number, "n/a", "last_number cannot use this row .*'n/a' is not a number"),
        (lambda prompt, response, answer: float(answer), "", "'answer' is empty"),
    ],
)
def test_an_answer_that_would_stop_the_run_later_is_refused_by_its_line(function, answer, message):
    with pytest.raises(SettingError, match=f"p.csv, line 3: .*{message}"):
        prepare(function, [1, answer, 3])


def test_an_empty_answer_that_is_scored_is_reported_and_one_that_is_declined_is_not(recwarn):
    prepare(lambda prompt, response, answer: 1 if answer else None, [1, ""])
    assert not recwarn
    with pytest.warns(PPOWarning, match="'answer' is empty in 2 of the prompts, first at .*line 3"):
        prepare(lambda prompt, response, answer: float(answer in response), [1, "", ""])


@given(st.lists(st.booleans(), min_size=1, max_size=7), st.integers(1, 7))
def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass(passed, k):
    k = min(k, len(passed))
    subsets = [any(subset) for subset in combinations(passed, k)]
    assert pass_at(k, len(passed), sum(passed)) == pytest.approx(sum(subsets) / len(subsets))
