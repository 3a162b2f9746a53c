"""Short fits on a pretend device, and on a real one where there is one (``make gpu``)."""

import logging
import re
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from batched_envs import Doors, LikeIsaacLab, LikeManiSkill
from fleets import Fleet, Remembering
from fleets import small_agent as fleet_agent
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import ROOT, fit, small_data, small_ppo
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from lightning_utilities import apply_to_collection
from pretend_device import DEVICE, Generator, PretendDevice, RealGenerator, is_tagged
from tiny_language import small_agent, small_prompts
from torchrl_modules import Actor, Critic
from toy_envs import AnySpaces, CostlyRecall, Masked, Recall, write_recall_episodes
from toy_games import TEAMS, Choir, Parts, Race, Tag

from ppo_lightning import (
    PPO,
    RND,
    TRPO,
    ActorCritic,
    AdaptiveKLLoss,
    Attention,
    Cloning,
    Constraint,
    Encoder,
    EntropyBonus,
    GroupBaseline,
    GymRollouts,
    MonteCarlo,
    NormalizedValue,
    NormalizeScores,
    PettingZooRollouts,
    ReferenceKL,
    ScaleRewards,
    SelfPlay,
    SequenceClipLoss,
    TorchRLAgent,
)
from ppo_lightning.callbacks import PeriodicEvaluation
from ppo_lightning.cli.assembly import FitCLI
from ppo_lightning.cli.run_plan import plan_run
from ppo_lightning.tracing import Program
from ppo_lightning.updates import Update


class Recurrent(Encoder):
    def build(self, entry):
        self.layer = torch.nn.LSTM(1, 3, num_layers=2, dropout=0.5, batch_first=True)
        return 3

    def forward(self, value):
        # cuDNN would refuse the backward pass.
        assert self.layer.training or not torch.is_grad_enabled()
        return self.layer(value[..., None])[0][:, -1]


def agent(**settings):
    return small_ppo(agent=ActorCritic(**settings))


def spaces(observation, action):
    return small_data(partial(AnySpaces, observation, action))


def with_streams_and_imitation():
    write_recall_episodes("recall.npz")
    model = small_ppo(
        agent=ActorCritic(memory=Attention(3), value_head=NormalizedValue()),
        transforms=[RND(), Cloning("recall.npz", pretrain_steps=1)],
        streams={"cost": Constraint(1)},
        recompute_advantages=True,
    )
    return model, small_data(CostlyRecall, signals=["cost"])


games = partial(PettingZooRollouts, num_envs=2, rollout_steps=4, total_steps=40)
PENDULUM = partial(small_data, "Pendulum-v1", env_kwargs={"max_episode_steps": 9})
FITS = {
    "discrete": lambda: (small_ppo(max_kl=1.0, recompute_advantages=True), small_data()),
    "gaussian": lambda: (
        small_ppo(transforms=[ScaleRewards()], policy_loss=AdaptiveKLLoss()),
        PENDULUM(),
    ),
    "squashed": lambda: (agent(continuous_head="squashed"), PENDULUM()),
    "beta": lambda: (agent(continuous_head="beta"), PENDULUM()),
    "memory": lambda: (agent(memory="lstm"), small_data(Recall, info_keys=["none"])),
    "streams and imitation": with_streams_and_imitation,
    "a user's LSTM": lambda: (agent(encoders={"observation": Recurrent()}), small_data()),
    "pictures": lambda: (agent(), spaces(Box(0, 255, (36, 36, 1), np.uint8), Discrete(2))),
    "large numbers": lambda: (
        agent(),
        spaces(Box(5e8, 5e8 + 1, (2,), np.float64), MultiDiscrete([300, *[2] * 15])),
    ),
    "no critic": lambda: (
        small_ppo(estimator=MonteCarlo(baseline=False), value_loss=None, accumulation=2),
        small_data(Masked),
    ),
    "compiled step": lambda: (small_ppo(compile=True), small_data()),
    "compiled gradient": lambda: (small_ppo(compile=True, optimizer=torch.optim.SGD), PENDULUM()),
    "sets": lambda: (
        small_ppo(agent=fleet_agent(), transforms=[Remembering()]),
        small_data(Fleet, rollout_steps=4),
    ),
    "trpo": lambda: (TRPO(), small_data()),
    "workers": lambda: (small_ppo(), small_data(backend="async")),
    "envpool": lambda: (small_ppo(), small_data(backend="envpool")),
    "torchrl": lambda: (small_ppo(), small_data("InvertedPendulum-v5", backend="torchrl")),
    "tensor": lambda: (small_ppo(compile=True), small_data(Doors)),
    "turns": lambda: (agent(memory="gru", sequence_length=4), games(Race, opponents=SelfPlay())),
    "teams": lambda: (small_ppo(), games(Parts, teams=TEAMS)),
    "batched games": lambda: (small_ppo(), games(Choir)),
    "batched self-play": lambda: (
        agent(memory="gru", sequence_length=4),
        games(Tag, opponents=SelfPlay(), env_kwargs={"hare": (0, 2), "tells": ["done"]}),
    ),
    "vector": lambda: (small_ppo(), small_data(backend="vector")),
    "torchrl modules": lambda: (small_ppo(agent=TorchRLAgent(Actor, Critic)), small_data()),
    "language": lambda: (
        small_ppo(agent=small_agent(), transforms=[NormalizeScores(), ReferenceKL()]),
        small_prompts(),
    ),
    "groups": lambda: (
        small_ppo(
            agent=small_agent(stop=["bad film"]),
            estimator=GroupBaseline(),
            policy_loss=SequenceClipLoss(),
            value_loss=None,
            accumulation=2,
        ),
        small_prompts(responses_per_prompt=4),
    ),
    "lora": lambda: (small_ppo(agent=small_agent(lora_rank=2, shared=True)), small_prompts()),
}


@pytest.fixture
def pretend(monkeypatch):
    """It notes what is read back inside an epoch as a fault."""
    mode = PretendDevice()
    monkeypatch.setattr(MPSAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(
        "lightning.fabric.accelerators.mps.MPSAccelerator.is_available", lambda: True
    )
    monkeypatch.setattr(torch, "Generator", Generator)
    monkeypatch.setattr(torch, "Event", Mock())
    monkeypatch.setattr(torch.mps, "get_rng_state", lambda _: torch.get_rng_state())
    monkeypatch.setattr(torch.mps, "set_rng_state", lambda state, _: torch.set_rng_state(state))
    # A graph would run below the mode, so what it would hold runs as it is.
    monkeypatch.setattr(Program, "_trace", lambda self, given: (None, self.function(*given)))
    run_epoch = Update.run_epoch

    def watched(*args):
        mode.reads.clear()
        run_epoch(*args)
        mode.faults += [f"inside an epoch: {read}" for read in mode.reads]

    monkeypatch.setattr(Update, "run_epoch", watched)
    return mode


def fit_and_resume(name, accelerator, **settings):
    callbacks = lambda: [PeriodicEvaluation(1, episodes=1)]  # noqa: E731
    model, data = FITS[name]()
    rows = fit(model, data, callbacks(), accelerator=accelerator, max_epochs=1, **settings)
    model.trainer.save_checkpoint("half.ckpt")
    return rows + fit(*FITS[name](), callbacks(), "half.ckpt", accelerator=accelerator, **settings)


@pytest.mark.parametrize("name", FITS)
def test_on_the_pretend_device(name, pretend, caplog):
    with pretend, caplog.at_level(logging.INFO):
        rows = fit_and_resume(name, "mps")
    # A language model's minibatch is cut to its longest text, and transformers reads the mask.
    # Sets are gathered on the host, and grouped by size there.
    language = "language/(tokens|text_model|trunk|logits|sharing)"
    excused = re.compile(rf"inside an epoch: .*({language}|spaces/ragged|agents/items)\.py")
    assert sorted({fault for fault in pretend.faults if not excused.match(fault)}) == []
    assert len(rows) >= 2 and max(row["policy/first_ratio_error"] for row in rows) < 1e-3
    assert "GPU available: True (mps), used: True" in caplog.text
    assert not [line for line in caplog.messages if line.endswith(", exactly.")]


def test_a_checkpoint_that_was_loaded_onto_the_device_trains_on(pretend, monkeypatch):
    def onto_device(path, *_):  # as map_location does
        return apply_to_collection(torch.load(path), torch.Tensor, lambda each: each.to(DEVICE))

    def set_state(generator, state):
        assert not is_tagged(state), "a generator takes its state from the CPU"
        return RealGenerator.set_state(generator, state)

    monkeypatch.setattr("ppo_lightning.runtime.private.load_like_lightning", onto_device)
    monkeypatch.setattr(Generator, "set_state", set_state)
    with pretend:
        model = small_ppo()
        fit(model, small_data(rollouts=1), accelerator="mps")
        model.trainer.save_checkpoint("half.ckpt")
        loaded = PPO.load_from_checkpoint("half.ckpt", map_location=DEVICE)
        (row,) = fit(loaded, small_data(), accelerator="mps")
    assert row["env_steps"] == 64 and pretend.faults == []


@pytest.mark.parametrize("simulator", [LikeIsaacLab, LikeManiSkill, Doors])
def test_tensors_stay_on_the_device_from_the_simulator_to_the_optimiser(simulator, pretend):
    reads = []

    def note_reads(*_):
        # One flag for each check of the rollout may be read, but nothing as the steps are taken.
        reads.append([read for read in pretend.reads if "rollouts/checks.py" not in read])

    watch = LambdaCallback(
        on_train_epoch_start=lambda *_: pretend.reads.clear(), on_train_batch_start=note_reads
    )
    with pretend:
        env = Doors if simulator is Doors else simulator(device=DEVICE)
        fit(small_ppo(agent=ActorCritic(memory="gru")), small_data(env), [watch], accelerator="mps")
    assert pretend.faults == [] and len(reads) == 2
    if simulator is LikeManiSkill:  # it can be saved, so its first rollout records a trial
        reads[0] = [read for read in reads[0] if "rollouts/snapshots/" not in read]
    assert all(len(each) <= 1 and "a copy" not in str(each) for each in reads)


def test_self_play_on_a_batched_game_reads_nothing_back_as_it_steps(pretend):
    def reads(steps):
        game = {"hare": (0, 2), "tells": ["done", "mask"], "device": DEVICE}
        data = games(Tag, rollout_steps=steps, opponents=SelfPlay(), env_kwargs=game)
        player = ActorCritic(memory="gru")
        player.build(data.spaces, critic=True)
        collector = iter(data.start(player.to(DEVICE).eval(), 0))
        next(collector)  # the first records a snapshot's trial
        pretend.reads.clear()
        batch = next(collector)
        # TorchRL's own step_and_maybe_reset asks whether any game is done.
        asks = next(at for at, line in enumerate(source, 1) if "step_and_maybe_reset" in line)
        own = [read for read in pretend.reads if not read.endswith(f"batched.py:{asks}")]
        return own, batch["valid"].tolist()

    source = (ROOT / "ppo_lightning/games/batched.py").read_text().splitlines()
    with pretend:
        (few, _), (many, valid) = reads(4), reads(8)
    assert few == many and pretend.faults == [] and not all(valid[1])


@pytest.mark.parametrize(
    ("fault", "named"),
    [
        (lambda x: x + torch.ones(2), "mixes devices"),
        (lambda x: torch.ones(2)[x.long()], "mixes devices"),
        (lambda x: x.double(), "float64"),
        (lambda x: x.numpy(), "numpy"),
        (lambda x: torch.rand(2, device=x.device, generator=torch.Generator()), "generator"),
    ],
)
def test_the_pretend_device_catches_a_planted_fault(fault, named, pretend):
    with pretend:
        fault(torch.ones(2).to(DEVICE) * 0)
    assert named in pretend.faults[0]


def test_the_pretend_device_catches_a_read_inside_an_epoch(pretend):
    class Reads(EntropyBonus):
        def forward(self, batch):
            assert batch["entropy"].mean() > 0
            return super().forward(batch)

    with pretend:
        fit(small_ppo(entropy=Reads()), small_data(rollouts=1), accelerator="mps")
    assert "inside an epoch: __bool__" in pretend.faults[0]


@pytest.mark.parametrize(
    ("flags", "device"),
    [
        ([], "cpu"),
        (["--trainer.accelerator=gpu"], "mps"),
        (["--model.agent.hidden_sizes=[600,600]"], "mps"),
    ],
)
def test_the_command_keeps_small_networks_on_the_cpu_unless_asked(flags, device, pretend):
    assert FitCLI(plan_run(flags)).trainer.strategy.root_device.type == device


HAS_GPU = torch.cuda.is_available() or torch.backends.mps.is_available()
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")


@needs_gpu
@pytest.mark.parametrize("name", FITS)
def test_on_a_gpu(name):
    assert max(row["policy/first_ratio_error"] for row in fit_and_resume(name, "gpu")) < 1e-2


@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "16-mixed"])
@pytest.mark.parametrize("compile", [False, True])
def test_learns_on_a_gpu(precision, compile):
    model = PPO(compile=compile and precision != "16-mixed")
    history = fit(model, GymRollouts(total_steps=20_000), accelerator="gpu", precision=precision)
    assert history[-1]["episode/return"] > 80
    assert max(row["policy/first_ratio_error"] for row in history) < 0.1
