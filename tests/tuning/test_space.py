import pytest

from ppo_lightning.errors import SettingError
from ppo_lightning.tuning.builtin import Task, builtin_space
from ppo_lightning.tuning.ranges import Choices, Interval, read_range
from ppo_lightning.tuning.space import read_request

START = {
    "model.learning_rate": 1e-3,
    "model.estimator.gamma": 0.97,
    "model.estimator.gae_lambda": 0.95,
    "model.policy_loss": "ClipLoss",
    "model.policy_loss.epsilon": 0.2,
    "model.entropy.weight": 0.0,
    "model.value_loss.weight": 0.5,
    "model.agent.initial_log_std": 0.0,
    "model.update_epochs": 10,
    "model.minibatch_size": 48,
    "model.max_kl": None,
    "data.rollout_steps": 32,
    "data.total_steps": 8192,
}


def builtin(continuous=False, language=False, sequence_length=1):
    return builtin_space(START, Task(continuous, language, 8, sequence_length))


def request(searched=(), fixed=(), has_own_metric=False):
    return read_request([text.split("=") for text in searched], fixed, True, START, has_own_metric)


def test_the_built_in_space_suits_the_task_and_holds_the_start():
    discrete, continuous = builtin(), builtin(continuous=True)
    assert continuous.keys() - discrete.keys() == {"model.agent.initial_log_std"}
    assert [max(each["model.entropy.weight"].values) for each in (discrete, continuous)] == [
        0.1,
        0.01,
    ]
    assert all(each.position(START[name]) is not None for name, each in continuous.items())
    assert list(builtin(language=True)) == ["model.learning_rate", "model.policy_loss.epsilon"]
    recurrent = builtin(sequence_length=16)
    assert recurrent["model.minibatch_size"].values == [48, 96]
    assert recurrent["data.rollout_steps"].values == [16, 32, 64]  # 16 updates of 8 x 64 steps


def test_a_scheduled_setting_goes_by_its_short_name():
    start = START | {"model.schedules.learning_rate": "Linear"}
    asked = read_request([("learning_rate", "0.1..0.2")], (), False, start, False)
    assert list(asked.space(builtin())) == ["model.learning_rate"]


def test_own_ranges_and_pins_take_the_place_of_built_in_ones():
    asked = request(["policy_loss=[ClipLoss, FixedKLLoss]", "gae_lambda=0..1"], ["gamma", "data"])
    space = asked.space(builtin())
    assert builtin().keys() - space.keys() == {
        "model.policy_loss.epsilon",
        "model.estimator.gamma",
        "data.rollout_steps",
    }
    assert str(space["model.estimator.gae_lambda"]) == "0.0..1.0"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("-2..1e1", Interval(-2, 10)),
        ("1.0..3", Interval(1.0, 3.0)),
        ("log:1e-5..1", Interval(1e-5, 1.0, log=True)),
        ("[3, 1e-5, 3]", Choices([1e-5, 3])),
        ("[[64, 64], null, '1']", Choices([[64, 64], None, "1"])),
    ],
)
def test_a_range_reads_as_typed_and_as_stored(text, expected):
    assert repr(read_range("x", text)) == repr(read_range("x", str(expected))) == repr(expected)


def test_rounding_keeps_what_tells_values_apart():
    assert Interval(1e-5, 1.0, log=True).value(1.23456e-4) == 1.23e-4
    assert Interval(0.999, 0.9999, log=True).value(0.99912345) == 0.999123


@pytest.mark.parametrize(
    ("searched", "fixed", "words"),
    [
        (["gamma=0.9"], [], "no range"),
        (["gamma=[0.9]"], [], "two choices or more"),
        (["gamma=0.99..0.9"], [], "to a higher one"),
        (["gamma=log:0..1"], [], "must start above 0"),
        (["gamma=0..1", "model.estimator.gamma=0..1"], [], "two ranges"),
        (["weight=0..1"], [], "model.entropy.weight or model.value_loss.weight"),
        ([], ["gama"], "nearest are model.estimator.gamma"),
        ([], ["model.gamma"], "nearest are model.estimator.gamma"),
        (["gamma=0..1"], ["model.estimator"], "both searched and pinned"),
        (["total_steps=1..9"], [], "cannot be searched"),
        (["data.env_kwargs.bonus=0..9"], [], "may change the task"),
        (["data.opponents=[null, SelfPlay]"], [], "may change the task"),
        (["model.agent.api_key=[hunter2-a, hunter2-b]"], [], "holds a secret"),
    ],
)
def test_what_is_unclear_or_unfair_is_refused(searched, fixed, words):
    with pytest.raises(SettingError, match=words):
        request(searched, fixed)


def test_the_task_may_be_searched_under_a_metric_of_the_users():
    assert list(request(["data.env_kwargs.bonus=0..9"], has_own_metric=True).ranges)
