import pytest

from ppo_lightning.errors import SettingError
from ppo_lightning.storage import secrets

SECRETS = """api_key apiKey APIKEY x-api-key OPENAI_API_KEY_2 api_keys openai_key access_token token
    SIM_TOKEN HF_TOKEN refresh_token password db_password PASSWORD_PROD client_secret credentials
    aws_secret_access_key Authorization"""
OTHERS = """max_tokens obs_key eos_token pad_token_id think_token key keys score_key api_key_file
    token_type secret_word tokenizer passes pass_score private_obs_key steps_per_token"""


def test_names_of_secrets_are_told_from_names_that_only_look_so():
    assert [name for name in SECRETS.split() if not secrets.is_secret_name(name)] == []
    assert [name for name in OTHERS.split() if secrets.is_secret_name(name)] == []


def test_what_is_left_out_comes_back_from_its_variables(monkeypatch):
    given = {"auth": [{"user": "me", "password": "p"}], "api_keys": ("a", "b"), "token": 3}
    stored = secrets.without_secrets(given)
    assert stored == {
        "auth": [{"user": "me", "password": "${env:PPO_AUTH_0_PASSWORD}"}],
        "api_keys": ("${env:PPO_API_KEYS_0}", "${env:PPO_API_KEYS_1}"),
        "token": 3,
    }
    with pytest.raises(SettingError, match=r"auth.0.password .* variable PPO_AUTH_0_PASSWORD"):
        secrets.with_secrets(stored)
    for name, value in secrets.variables(given).items():
        monkeypatch.setenv(name, value)
    assert secrets.with_secrets(stored) == given


def test_a_value_from_the_environment_is_stored_as_its_reference_under_any_name(monkeypatch):
    monkeypatch.setenv("DATABASE", "me:hunter22@host")
    given = {"address": "db://${env:DATABASE}/table"}
    taken = secrets.with_secrets(given)
    assert taken == {"address": "db://me:hunter22@host/table"}
    assert secrets.without_secrets(taken) == given


@pytest.mark.parametrize(
    ("text", "hidden"),
    [
        ("--data.env_kwargs.api_key=a1", "--data.env_kwargs.api_key=<secret>"),
        ("--env_kwargs={g: 1, password: a1}", "--env_kwargs={g: 1, password: <secret>}"),
        ("kwargs ({'token': 'a 1', 'g': 2})", "kwargs ({'token': <secret>, 'g': 2})"),
        ("max_tokens=5, api_key=${env:KEY}", "max_tokens=5, api_key=${env:KEY}"),
    ],
)
def test_a_message_loses_the_values_that_are_named_like_secrets(text, hidden):
    assert secrets.hide(text) == hidden


def test_an_address_with_a_password_in_it_is_a_secret_under_any_name():
    given = {"database": "postgres://me:hunter22@host/db", "server": "http://host:80/a@b"}
    assert secrets.without_secrets(given) == given | {"database": "${env:PPO_DATABASE}"}
