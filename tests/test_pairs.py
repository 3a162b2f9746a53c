"""Every two features in one run. The runs are generated, and each holds many pairs at once.

The pairs that may be refused are those in the table of docs/combining.md.
"""

import logging
import math
import random
import re
import warnings
from functools import cache, partial
from itertools import combinations, product
from pathlib import Path

import pytest
import torch
import torch.distributed.fsdp  # once, and not in each forked process
from fleets import Fleet
from fleets import small_agent as fleet_agent
from helpers import ROOT, fit
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from local_actors import local_actors  # noqa: F401
from tiny_chat import praise, save_calling_model, small_dialogues
from tiny_language import brevity, goodness, save_model, small_agent, small_prompts
from tolls import Actor, BatchedTollGame, Critic, TensorTolls, TollGame, Tolls, in_turns
from torch.testing import assert_close
from two_processes import in_two_processes

import ppo_lightning as pl
from ppo_lightning.rollouts.evaluation import Request
from ppo_lightning.runtime import processes, shards

SELF_PLAY = partial(pl.SelfPlay, fixed_share=0.3, earlier_share=0.4, copy_every=1)
TEAMS = {"one": "first", "two": "second"}
DATA = {
    "sync": lambda: partial(pl.GymRollouts, Tolls),
    "async": lambda: partial(pl.GymRollouts, Tolls, backend="async", num_workers=1),
    "vector": lambda: partial(pl.GymRollouts, "Tolls-v0", backend="vector"),
    "tensor": lambda: partial(pl.GymRollouts, TensorTolls),
    "teams": lambda: partial(pl.PettingZooRollouts, TollGame, teams=TEAMS),
    "turns": lambda: partial(pl.PettingZooRollouts, in_turns, opponents=SELF_PLAY()),
    "batched": lambda: partial(pl.PettingZooRollouts, BatchedTollGame, opponents=SELF_PLAY()),
    "Pick": lambda: partial(pl.GymRollouts, Fleet),
}
TEXTS = ("TokenRollouts", "tools", "DialogueRollouts")
SMALL = partial(pl.ActorCritic, hidden_sizes=[4], sequence_length=2)
AGENTS = {
    "ActorCritic": lambda small: small(shared=False, critic_sizes=[3], critic_layer_norm=True),
    "lstm": lambda small: small(memory="lstm", memory_size=4, value_head=pl.ValueHead()),
    "Attention": lambda small: small(memory=pl.Attention(3)),
    "TorchRLAgent": lambda _: pl.TorchRLAgent(Actor, Critic),
    "LanguageAgent": lambda small: small(reference=True),
}
HALVING = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.5)
ESTIMATORS = {"GAE": pl.GAE, "NStep": lambda: pl.NStep(n=2), "MonteCarlo": pl.MonteCarlo}
#: Two workers of ``RayRollouts``, which run in the test's process.
LAGS = {"RayRollouts": 0, "max_lag": 1}
#: The features that a run may go without.
OPTIONS = ("Constraint", "RND", "Cloning", "Distillation", "ReferenceKLLoss", "ScaleRewards")
OPTIONS += ("own state", "Learner", "scheduler", "info_keys", "recompute_advantages")
OPTIONS += ("ReuseRollouts", "CriticReplay", "accumulation", "bf16", "evaluation", "compile")
STRATEGIES = {"DDP": "ddp_fork", "fsdp2": "fsdp2"}
#: A run has one feature of each group. The first is the plainest.
GROUPS = [
    (*DATA, *TEXTS),
    tuple(AGENTS),
    ("ClipLoss", "AdaptiveKLLoss", "TRPO"),
    tuple(ESTIMATORS),
    (None, *LAGS),
    (None, *STRATEGIES),
    *[(None, feature) for feature in OPTIONS],
]
#: These take seconds, so they come first, and are in no more runs than their own pairs need.
COSTLY = ("compile", *STRATEGIES)
#: A metric that shows that the feature has acted.
LOGS = {
    "teams": "team/two/return",
    "ClipLoss": "policy_loss/clip_fraction",
    "AdaptiveKLLoss": "policy_loss/beta",
    "TRPO": "trust_region/step_share",
    "Constraint": "cost/multiplier",
    "RND": "rnd/loss",
    "Cloning": "cloning/loss",
    "CriticReplay": "critic_replay/loss",
    "Distillation": "distillation/loss",
    "ReferenceKLLoss": "stay/kl",
    "Learner": "refit/learner/value/loss",
    "info_keys": "info/lane",
    "evaluation": "eval/return",
}


def refused_pairs():
    """Each row of the table has features in its first two cells."""
    known, found = {feature for group in GROUPS for feature in group}, set()
    for line in (ROOT / "docs/combining.md").read_text().splitlines():
        cells = [known & set(re.findall("`(.+?)`", cell)) for cell in line.split("|")[1:3]]
        found |= set(map(frozenset, product(*cells))) if cells else set()
    return found


REFUSED = refused_pairs()
# The table's rows in words: a language model reads only text, and prompts have no info.
APART = {frozenset([data, "LanguageAgent"]) for data in DATA}
APART |= set(map(frozenset, product(TEXTS, set(AGENTS) - {"LanguageAgent"})))
APART |= set(map(frozenset, product(["info_keys"], ["TokenRollouts", "tools"])))
WITH_LANGUAGE = [pair for pair in REFUSED if "LanguageAgent" in pair]
APART |= {pair ^ {"LanguageAgent", text} for pair, text in product(WITH_LANGUAGE, TEXTS)}
# Only a language model is sharded, so what is kept from the one is kept from the other.
APART |= {pair ^ {"LanguageAgent", "fsdp2"} for pair in APART | REFUSED if "LanguageAgent" in pair}
APART |= set(map(frozenset, product(["fsdp2"], set(AGENTS) - {"LanguageAgent"})))


def pairs_in(features):
    return set(map(frozenset, combinations(filter(None, features), 2)))


def completed(features, dice, wanted=frozenset()):
    """With a feature of each other group, chosen for the ``wanted`` pairs that it adds."""
    run, barred = list(features), REFUSED | APART
    if costly := [feature for feature in COSTLY if feature in run]:
        wanted = {pair for pair in wanted if costly[0] in pair}  # so each meets it only once
    if {"compile", "Constraint"} in wanted:  # bf16 would blur the components' eager comparison
        wanted = wanted - {frozenset(["compile", "bf16"])}
    for group in [*GROUPS[:2], *dice.sample(GROUPS[2:], len(GROUPS) - 2)]:
        if set(group) & set(features):
            continue
        gains = {}
        for feature in group:
            added = {frozenset([feature, other]) for other in run if feature and other}
            if feature not in COSTLY and not added & barred:
                gains[feature] = len(added & wanted)
        if not gains:
            return None
        run.append(max(gains, key=gains.get))
    return sorted(filter(None, run))


def covering_runs():
    every = [pair for groups in combinations(GROUPS, 2) for pair in product(*groups) if all(pair)]
    every.sort(key=lambda pair: [feature not in pair for feature in COSTLY])
    every.insert(0, ("sync", "compile"))  # it takes all the components, so one process traces them
    wanted, dice, runs = set(map(frozenset, every)) - REFUSED - APART, random.Random(0), []
    for pair in every:
        if frozenset(pair) in wanted:
            tries = filter(None, (completed(pair, dice, wanted) for _ in range(5)))
            runs.append(max(tries, key=lambda run: len(pairs_in(run) & wanted)))
            wanted -= pairs_in(runs[-1])
    return runs


RUNS = covering_runs()


def test_the_runs_hold_every_pair_that_the_table_does_not():
    group_of = {feature: at for at, group in enumerate(GROUPS) for feature in filter(None, group)}
    missing = {
        frozenset([first, second])
        for first, second in combinations(group_of, 2)
        if group_of[first] != group_of[second]
        and not any(first in run and second in run for run in RUNS)
    }
    assert missing == REFUSED | APART
    assert all(pair & {"LanguageAgent", "fsdp2", *TEXTS} for pair in APART)


class Refit(pl.Transform):
    """A further phase for the critic."""

    def __init__(self):
        super().__init__()
        self.learner = pl.Learner({"value": pl.ValueLoss()}, trains="critic")

    def forward(self, batch, gamma):
        return batch

    def before_update(self, batch):
        self.learner.fit(batch)


class OwnState(pl.Transform):
    """A user's, with a generator, a list and an optimiser in plain attributes."""

    def __init__(self):
        super().__init__()
        self.dice, self.draws = random.Random(0), []
        self.level = torch.zeros((), requires_grad=True)
        self.optimizer = torch.optim.Adam([self.level], 0.1)

    def forward(self, batch, gamma):
        self.draws.append(self.dice.random())
        self.level.grad = self.level.detach() - sum(self.draws)
        self.optimizer.step()
        return batch.set("reward", batch["reward"] + self.level.detach())


def data_for(run):
    if lags := [lag for feature, lag in LAGS.items() if feature in run]:
        return pl.RayRollouts(data_for(set(run) - set(LAGS)), 2, *lags)
    if {"TokenRollouts", "tools"} & set(run):
        reward = pl.WeightedRewards({"good": goodness, "cost": brevity}, {"cost": 0})
        settings = {"tools": [praise], "patience": None} if "tools" in run else {}
        return small_prompts(99, reward, num_envs=4, signals=["cost"], **settings)
    settings = {"info_keys": ["lane"]} if "info_keys" in run else {}
    if "DialogueRollouts" in run:
        return small_dialogues(num_envs=4, signals=["cost"], patience=None, **settings)
    (kind,) = set(run) & set(DATA)
    return DATA[kind]()(num_envs=2, rollout_steps=6, signals=["cost"], **settings)


def small_for(run):
    if "tools" in run:
        return partial(small_agent, save_calling_model(), stop=["</call>"])
    if "LanguageAgent" in run:
        return small_agent
    return partial(fleet_agent, layers=0, sequence_length=2) if "Pick" in run else SMALL


@cache
def sources(kind):
    """A teacher for this kind of data, and episodes that it has played."""
    data, teacher = data_for([kind]), pl.PPO(agent=small_for([kind])(), update_epochs=1)
    fit(teacher, data, max_epochs=1)
    teacher.trainer.save_checkpoint("teacher.ckpt")
    data.evaluate_request(teacher.agent, Request(2, 0, record=Path("played.npz")))
    return {name: Path(name).read_bytes() for name in ("teacher.ckpt", "played.npz")}


def write_sources(run):
    """Gives the recordings' name, and the teacher's."""
    if "LanguageAgent" in run:
        Path("said.csv").write_text("prompt,response\nthe film,was so so so good\nso,good")
        save = save_calling_model if "tools" in run else save_model
        return "said.csv", save("teacher", "llama")
    (kind,) = set(run) & set(DATA)
    for name, contents in sources(kind).items():
        Path(name).write_bytes(contents)
    return "played.npz", "teacher.ckpt"


def model_for(run):
    def pick(**choices):
        return [make() for name, make in choices.items() if name in run]

    played, teacher = write_sources(run) if {"Cloning", "Distillation"} & set(run) else (None, None)
    small = small_for(run)
    seed_everything(0, verbose=False)
    transforms = pick(
        RND=lambda: pl.RND(features=4),
        Cloning=lambda: pl.Cloning(played, pretrain_steps=1),
        Distillation=lambda: pl.Distillation(teacher),
        ScaleRewards=pl.ScaleRewards,
        CriticReplay=lambda: pl.CriticReplay(2),
        Learner=Refit,
        **{"own state": OwnState},
    )
    if "ReferenceKLLoss" in run and "LanguageAgent" not in run:
        transforms.append(pl.ReferencePolicy())
    transforms += pick(ReuseRollouts=lambda: pl.ReuseRollouts(2))
    settings = {
        "agent": next(make(small) for name, make in AGENTS.items() if name in run),
        "estimator": pick(**ESTIMATORS)[0],
        "transforms": transforms,
        "streams": dict(pick(Constraint=lambda: ("cost", pl.Constraint(0.5)))),
        "extra_objectives": dict(pick(ReferenceKLLoss=lambda: ("stay", pl.ReferenceKLLoss()))),
        "schedules": dict(pick(scheduler=lambda: ("learning_rate", HALVING))),
        "update_epochs": 2 if "recompute_advantages" in run else 1,
        "minibatch_size": 24,
        "compile": "compile" in run,
    }
    settings |= {"accumulation": 2} if "accumulation" in run else {}
    settings |= {"recompute_advantages": True} if "recompute_advantages" in run else {}
    if "TRPO" in run:
        return pl.TRPO(**settings, cg_iterations=2)
    (policy_loss,) = pick(ClipLoss=pl.ClipLoss, AdaptiveKLLoss=pl.AdaptiveKLLoss)
    return pl.PPO(**settings, policy_loss=policy_loss)


def train(run, name, caplog, start=None):
    """Two rollouts, each saved. Gives what each process had and had said at the end."""
    model, estimates = model_for(run), []

    def count_estimates(*_):
        model.estimator.register_forward_hook(lambda *_: estimates.append(1))

    def save(trainer, _):
        trainer.save_checkpoint(f"{name}-{trainer.current_epoch}.ckpt")
        ending = {
            "weights": {key: shards.whole(each) for key, each in model.state_dict().items()},
            "metrics": {k: v for k, v in model.metrics.items() if not k.startswith("time/")},
            "acted": acted(model, len(estimates)),
            "said": caplog.text,
            "alarms": [str(each.message) for each in warned if is_false_alarm(each)],
        }
        torch.save(ending, f"{name}-{trainer.global_rank}.pt")

    callbacks = [LambdaCallback(on_train_start=count_estimates, on_train_epoch_end=save)]
    callbacks += [pl.PeriodicEvaluation(1, episodes=2)] if "evaluation" in run else []
    strategies = [strategy for feature, strategy in STRATEGIES.items() if feature in run]
    settings = {"devices": 2, "strategy": strategies[0]} if strategies else {}
    settings |= {"precision": "bf16-mixed"} if "bf16" in run else {}
    with warnings.catch_warnings(record=True) as warned, caplog.at_level(logging.INFO):
        warnings.simplefilter("always", pl.PPOWarning)
        fitting = partial(fit, model, data_for(run), callbacks, start, max_epochs=2, **settings)
        if "fsdp2" in run:  # Lightning cannot fork it
            in_two_processes(fitting)
        else:
            fitting()
    return [torch.load(f"{name}-{rank}.pt") for rank in range(settings.get("devices", 1))]


def acted(model, estimates):
    """The features that have left a trace in a run of two rollouts."""
    held = {type(each): each for each in model.transforms}
    league = getattr(model.data, "league", None)
    is_sharded = any(shards.own_rows(each).numel() < each.numel() for each in model.parameters())
    traces = {feature: metric in model.metrics for feature, metric in LOGS.items()} | {
        "self-play": league is not None and league.opponents[-1].kind == "earlier",
        "ScaleRewards": pl.ScaleRewards in held and held[pl.ScaleRewards].returns.samples > 0,
        "own state": OwnState in held and len(held[OwnState].draws) == 2,
        "ReuseRollouts": pl.ReuseRollouts in held and "importance/weight" in model.metrics,
        "scheduler": model.metrics["update/learning_rate"] == model.learning_rate / 2,
        "recompute_advantages": estimates == 4,
        "RayRollouts": model.metrics.get("workers/lag") == 0,
        "max_lag": model.metrics.get("workers/lag") == 1 and "importance/weight" in model.metrics,
        "accumulation": model.update.plan().accumulation == 2,
        "bf16": model.trainer.precision == "bf16-mixed",
        "tools": model.metrics.get("info/tool_calls", 0) > 0,
        "DDP": processes.count() == 2 and not is_sharded,
        "fsdp2": processes.count() == 2 and is_sharded,
        "compile": model.update.description.startswith("compiled"),
    }
    return {feature for feature, is_there in traces.items() if is_there}


def is_false_alarm(warning):
    return warning.category is pl.PPOWarning and "KL has exploded" not in str(warning.message)


@pytest.mark.usefixtures("local_actors")
@pytest.mark.parametrize("run", RUNS, ids="+".join)
def test_a_run_scores_as_it_acted_and_is_repeated_by_a_resume(run, traced_only, caplog):
    whole, *others = train(run, "whole", caplog)
    self_play = {"self-play"} if {"turns", "batched"} & set(run) else set()
    assert whole["acted"] == set(run) & {*OPTIONS, *LOGS, *LAGS, *STRATEGIES, "tools"} | self_play
    assert whole["alarms"] == [] and "runs eagerly" not in whole["said"]
    assert all(map(math.isfinite, whole["metrics"].values()))
    assert whole["metrics"]["policy/first_ratio_error"] < (0.05 if "bf16" in run else 1e-4)
    for other in others:
        assert_close(other["weights"], whole["weights"], rtol=0, atol=0)
    assert pl.load_policy("whole-1.ckpt").agent is not None

    # A compiled run is resumed eagerly: that compares the two forms, and traces nothing again.
    again = train([each for each in run if each != "compile"], "end", caplog, "whole-0.ckpt")[0]
    (how,) = set(re.findall(r"Resuming at \d+ steps, (.*)\.", again["said"]))
    assert re.fullmatch("not exactly: [^;,]*compile[^;]*" if "compile" in run else "exactly", how)
    assert again["alarms"] == []
    close = {"rtol": 0.05, "atol": 0.02} if "bf16" in run else {"rtol": 1e-3, "atol": 1e-4}
    tolerance = close if "compile" in run else {"rtol": 0, "atol": 0}
    assert_close(again["weights"], whole["weights"], **tolerance)
    assert_close(again["metrics"], whole["metrics"], **tolerance)


@pytest.mark.usefixtures("local_actors")
@pytest.mark.parametrize("pair", sorted(map(sorted, REFUSED)), ids="+".join)
def test_a_pair_in_the_table_is_refused_before_it_trains(pair, caplog):
    data = {"TokenRollouts", "LanguageAgent"} - set(pair)
    data = sorted(data) if {"LanguageAgent", "fsdp2"} & set(pair) else []
    (other,) = set(pair) - {"LanguageAgent", "TRPO", "Pick", "lstm", "Attention"}
    # The error of another process arrives as text.
    kind = torch.multiprocessing.ProcessRaisedException if other == "fsdp2" else pl.PPOError
    with pytest.raises(kind, match=f"SettingError.*{other}" if other == "fsdp2" else other):
        train(completed([*pair, *data], random.Random(0)), "refused", caplog)
    assert not Path("refused-0.ckpt").exists() and "Compiling" not in caplog.text
