"""Which prompts are answered, by which process, and what is said of the count."""

import json
from collections import Counter
from itertools import product
from pathlib import Path

import pytest
from helpers import cli, fit, small_ppo
from tiny_language import WORDS, save_model, small_agent, small_prompts, write_config

from ppo_lightning.callbacks.evaluation import PeriodicEvaluation
from ppo_lightning.language.text_model import TextModel

PAIRS = [" ".join(pair) for pair in product(WORDS[2:], repeat=2)]


def test_evaluate_says_what_it_scored(capsys):
    command = write_config()
    Path("prompts.txt").write_text("so\nthe film")
    assert cli(*command, "--data.total_steps=1", "--run_dir=run", "--report=false") == 0

    def said(*flags):
        capsys.readouterr()
        assert cli("evaluate", "run", "--episodes=100", *flags) == 0
        return capsys.readouterr().out

    assert "over 2 responses to 2 training prompts." in said()
    assert "over 100 responses to 2 training prompts." in said("--sample")
    Path("other.txt").write_text("film")
    found = json.loads(said("--prompts=other.txt", "--json"))
    assert (found["episodes"], found["prompts"], found["training_prompts"]) == (1, 1, False)


def test_each_prompt_is_tokenized_once_however_often_it_is_evaluated(monkeypatch):
    tokenize, counts = TextModel.tokenize, Counter()

    def counting(model, prompt):
        counts[prompt.text] += 1
        return tokenize(model, prompt)

    monkeypatch.setattr(TextModel, "tokenize", counting)
    agent = small_agent()
    history = fit(small_ppo(agent=agent), small_prompts(), [PeriodicEvaluation(1)])
    assert sum("eval/return" in row for row in history) > 1
    assert list(counts.values()) == [1, 1, 1]


def noting(prompt, response):
    with Path("asked.txt").open("a") as file:
        file.write(f"{prompt}\n")
    return PAIRS.index(prompt)


def test_two_processes_answer_the_prompts_that_one_would():
    folder, found = save_model(), []
    for count in (1, 2):
        data = small_prompts(1, noting, PAIRS[:12], eval_prompts=PAIRS[12:], num_envs=12 // count)
        data.total_steps, model = 1, small_ppo(agent=small_agent(folder))
        parallel = {"devices": 2, "strategy": "ddp_fork"} if count > 1 else {}
        fit(model, data, [PeriodicEvaluation(1, episodes=7)], **parallel)
        found.append((sorted(Path("asked.txt").read_text().splitlines()), model.metrics))
        Path("asked.txt").unlink()
    (asked, alone), (shared, together) = found
    assert shared == asked and len(set(asked)) == len(asked) == 12 + 7
    assert together["eval/return"] == pytest.approx(alone["eval/return"])


def test_a_resume_takes_samples_that_an_editor_has_saved():
    command = [*write_config(), "--run_dir=run", "--report=false"]
    assert cli(*command, "--data.total_steps=1") == 0
    path = Path("run/samples.jsonl")
    kept = path.read_text().splitlines()
    later = json.dumps(json.loads(kept[0]) | {"env_steps": 10**6})
    text = "\r\n\r\n".join([*kept, "a note", later, '{"env_steps": 10'])
    path.write_bytes(text.encode("utf-8-sig"))
    assert cli(*command, "--data.total_steps=40", "--resume=auto") == 0
    lines = path.read_text("utf-8-sig").splitlines()
    assert lines[:9] == [*kept, "a note"]
    assert all(json.loads(line)["env_steps"] < 100 for line in lines[9:])
