"""Each published variant in examples/papers: its defining property, its config, and its row."""

import ast
import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from categorical_critic import CategoricalValue
from coloured_noise import ColouredAgent, ColouredGaussian
from dual_clip import DualClipLoss
from helpers import ROOT, batches, cli, collect, fit, rows, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from kl_learning_rate import FollowKL
from lagrangian import SpeedLimit
from rnd import SmallRND
from scipy import signal, stats
from shrink_and_perturb import ShrinkAndPerturb
from spo import SPOLoss
from symmetry import Symmetry
from tensordict import TensorDict
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close
from toy_envs import Counter
from v_trace import VTrace

import ppo_lightning
from ppo_lightning import GAE, RND, ActorCritic, Spaces, Stream, testing
from ppo_lightning.envs import Pendulum

PAPERS = ROOT / "examples/papers"
NAMES = sorted(path.stem for path in PAPERS.glob("*.py"))
PENDULUM = partial(small_data, "Pendulum-v1")


def losses(objective, ratio, advantage):
    steps = {"log_ratio": ratio.log(), "advantage": torch.full_like(ratio, advantage)}
    return objective(TensorDict(steps, ratio.shape))["loss"]


@pytest.mark.parametrize("name", NAMES)
def test_its_config_trains_by_the_command_in_its_first_line(name):
    command = (PAPERS / f"{name}.yaml").read_text().splitlines()[0].split()[2:]
    command = [PAPERS / word if word.endswith(".yaml") else word for word in command]
    np.savez("expert.npz", observations=np.zeros((2, 3)), actions=np.zeros((2, 1)))
    short = ["--data.num_envs=2", "--data.rollout_steps=16", "--data.total_steps=64"]
    assert cli(*command, *short, "--model.update_epochs=2", "--run_dir=run", "--report=false") == 0
    assert float(rows("run")[1]["policy/kl"]) > 0


@pytest.mark.parametrize("name", NAMES)
def test_it_uses_documented_names_and_the_docs_give_its_length(name):
    text, reference = (PAPERS / f"{name}.py").read_text(), (ROOT / "docs/reference.md").read_text()
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom) and node.module.startswith(ppo_lightning.__name__):
            assert all(f"::: {node.module}.{each.name}\n" in reference for each in node.names)
    row = re.search(rf"papers/{name}\.py\).*\| (\d+) \|", (ROOT / "docs/papers.md").read_text())
    assert int(row[1]) == len(text.splitlines())


@given(st.floats(-5, 5).filter(lambda advantage: abs(advantage) > 0.1))
def test_spo_is_lowest_at_the_bound_on_the_advantages_side(advantage):
    ratio = torch.linspace(0.5, 1.5, 101)
    best = ratio[losses(SPOLoss(0.2), ratio, advantage).argmin()]
    assert best == pytest.approx(1.2 if advantage > 0 else 0.8)


def test_dual_clip_caps_the_loss_of_a_negative_advantage_alone():
    ratio = torch.tensor([0.1, 2, 100])
    assert losses(DualClipLoss(), ratio, -1).tolist() == pytest.approx([0.8, 2, 3])
    assert losses(DualClipLoss(), ratio, 1).tolist() == pytest.approx([-0.1, -1.2, -1.2])


def test_v_trace_is_gae_on_policy_and_truncates_ratios_off_it():
    testing.check_estimator(VTrace())
    batch = testing.example_batch().set("log_ratio", torch.zeros(3, 8))
    assert_close(VTrace()(batch.copy())["value_target"], GAE()(batch.copy())["value_target"])
    ones, never = torch.ones(1, 3), torch.zeros(1, 3).bool()
    steps = {"reward": ones, "old_value": 0 * ones, "next_value": 0 * ones, "done": never}
    steps |= {"terminated": never, "log_ratio": torch.tensor([[3, 0.5, 0.25]]).log()}
    targets = VTrace(0.5, 1)(TensorDict(steps, [1, 3]))["value_target"]
    assert targets[0].tolist() == pytest.approx([1 + 0.5 * 0.5625, 0.5 * (1 + 0.5 * 0.25), 0.25])


def test_v_trace_gets_the_ratios_of_the_policy_as_each_epoch_finds_it():
    class Watching(VTrace):
        def forward(self, batch):
            largest.append(float(batch["log_ratio"].abs().max()))
            return super().forward(batch)

    largest = []
    model = small_ppo(estimator=Watching(), recompute_advantages=True, update_epochs=3)
    fit(model, small_data(rollouts=1))
    assert largest[0] == 0 < largest[1] != largest[2] > 0


def test_the_speed_limit_costs_just_the_fast_steps():
    env = SpeedLimit(gym.make("HalfCheetah-v5"), limit=0)
    env.reset(seed=0)
    env.action_space.seed(0)
    infos = [env.step(env.action_space.sample())[4] for _ in range(30)]
    assert {(info["x_velocity"] > 0, info["cost"]) for info in infos} == {(True, 1), (False, 0)}


class Corridor(gym.Env):
    """Pays nothing. One action goes on, and the other goes back to the start."""

    observation_space, action_space = gym.spaces.Discrete(13), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place, self.steps = (self.place + 1) * int(action), self.steps + 1
        return self.place, 0.0, False, self.steps == 12, {"depth": self.place}


def test_rnd_explores_where_the_reward_gives_no_hint():
    def depth(transforms):
        agent = ppo_lightning.ActorCritic(value_head=ppo_lightning.ValueHead())
        model = small_ppo(agent=agent, transforms=transforms, minibatch_size=96, learning_rate=2e-3)
        found = fit(
            model, small_data(Corridor, 24, num_envs=16, rollout_steps=12, signals=["depth"])
        )
        return max(row["episode/depth"] for row in found[5:])

    # A policy that tosses a coin has a depth of about 1 on each of 12 steps.
    assert depth([]) < 14 < 25 < depth([RND(features=32)])


def test_small_rnd_pays_less_for_what_it_has_trained_on():
    model = small_ppo(transforms=[SmallRND()], streams={"novelty": Stream()}, update_epochs=30)
    first, last = batches(model, small_data(Counter))
    assert last["novelty", "reward"].max() < first["novelty", "reward"].min() / 10
    unseen = model.transforms[0].loss({"next_observation": torch.tensor([-3.0])})["loss"]
    assert unseen > 10 * last["novelty", "reward"].max()


def test_the_categorical_critic_learns_a_gaussians_share_of_each_bin():
    head, features = CategoricalValue(0, 10, bins=10), torch.ones(1)
    head.build(1)
    optimizer = torch.optim.Adam(head.parameters(), 0.2)
    for _ in range(300):
        optimizer.zero_grad()
        head.error(features, torch.tensor(4.3)).backward()
        optimizer.step()
    expected = torch.tensor(stats.norm(4.3, 0.75).cdf(range(11))).diff().float()
    assert_close(head.layer(features).softmax(-1), expected, atol=2e-3, rtol=0)
    assert head(features).item() == pytest.approx(4.3, abs=0.01)


@pytest.mark.parametrize(
    "make", [ColouredGaussian, ppo_lightning.ActorCritic(continuous_head="coloured").make_head]
)
def test_coloured_noise_has_unit_variance_and_power_that_falls_with_frequency(make):
    spaces = Spaces.from_gymnasium(*[gym.spaces.Box(-1, 1, (1,))] * 2)
    noise = make(spaces.action[0]).rollout_noise(2000, 64, torch.Generator())[..., 0]
    frequency, power = signal.periodogram(noise.numpy(), axis=0)
    slope = stats.linregress(
        *(torch.tensor(x[1:-1]).log() for x in (frequency, power.mean(1)))
    ).slope
    assert (slope, float(noise.var())) == pytest.approx((-0.5, 1), abs=0.03)


@pytest.mark.parametrize("env", ["Pendulum-v1", Pendulum])
def test_an_agents_actions_carry_that_noise_only_inside_a_rollout(env):
    agent = ColouredAgent()
    batch = collect(small_data(env, num_envs=32, rollout_steps=64), agent)
    noise = (batch["action"] - batch["old_distribution"][..., :1])[..., 0]
    assert (noise[:, 1:] * noise[:, :-1]).mean() == pytest.approx(0.31, abs=0.08)
    alone = agent.act(
        {"observation": torch.zeros(3, 3)}, None, torch.zeros(3, 0), torch.Generator()
    )
    assert alone.action["action"].shape == (3, 1)


def test_coloured_noise_is_the_same_in_a_compiled_rollout(traced_only):
    first, second = (
        fit(small_ppo(agent=ColouredAgent(hidden_sizes=[4]), compile=each), small_data(Pendulum))[1]
        for each in (True, False)
    )
    assert first["policy/kl"] == pytest.approx(second["policy/kl"], rel=1e-2)


def test_the_symmetry_loss_makes_mirrored_states_take_mirrored_actions():
    def error(weight):
        model = small_ppo(transforms=[Symmetry(weight)], update_epochs=10)
        return fit(model, PENDULUM(rollouts=4))[-1]["symmetry/error"]

    testing.check_transform(Symmetry(), PENDULUM())
    assert error(100.0) < error(0.0) / 20


def test_shrink_and_perturb_moves_its_share_of_the_way_to_new_weights():
    def weights(*callbacks):
        model = small_ppo(agent=ActorCritic(value_head=None), learning_rate=0)
        fit(model, small_data(rollouts=1), callbacks)
        return parameters_to_vector(model.parameters()).detach()

    old, new = weights(), weights(ShrinkAndPerturb(1))
    assert abs(torch.cosine_similarity(old, new, 0)) < 0.1 and new.norm() == pytest.approx(
        old.norm().item()
    )
    assert_close(weights(ShrinkAndPerturb(0.25)), 0.75 * old + 0.25 * new)


def test_the_rate_follows_the_kl_and_survives_a_resume():
    def rates(target, rollouts, path=None):
        model = small_ppo(
            schedules={"learning_rate": FollowKL(target, reach=2)}, learning_rate=3e-3
        )
        found = fit(model, small_data(rollouts=rollouts), ckpt_path=path)
        model.trainer.save_checkpoint("saved.ckpt")
        return [row["update/learning_rate"] for row in found]

    assert rates(1e-9, 3) == pytest.approx([3e-3, 2e-3, 1.5e-3])
    assert rates(9, 1) + rates(9, 3, "saved.ckpt") == pytest.approx([3e-3, 4.5e-3, 6e-3])
