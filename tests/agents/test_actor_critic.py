import pytest
import torch
from helpers import collect, fit, small_data, small_ppo
from torch.testing import assert_close
from toy_envs import Counter, Masked, Recall
from user_parts import ForgetsMask, NoisyLayers

from ppo_lightning import ActorCritic, Agent, Damped
from ppo_lightning.agents.numpy_actor import NumpyActor
from ppo_lightning.batch import unpack
from ppo_lightning.errors import SettingError, SimulatorError

AGENTS = {
    "normaliser": (ActorCritic, {}, "Pendulum-v1"),
    "dropout and batch norm": (NoisyLayers, {}, "CartPole-v1"),
    "beta": (ActorCritic, {"continuous_head": "beta"}, "Pendulum-v1"),
    "coloured": (ActorCritic, {"continuous_head": "coloured"}, "Pendulum-v1"),
    "squashed": (ActorCritic, {"continuous_head": "squashed"}, "Pendulum-v1"),
    "masks": (ActorCritic, {"shared": True}, Masked),
    "lstm": (ActorCritic, {"memory": "lstm", "sequence_length": 4}, Recall),
    "shared gru": (
        ActorCritic,
        {"memory": "gru", "shared": True, "critic_only": ["secret"]},
        Recall,
    ),
}


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("case", AGENTS)
def test_at_learning_rate_zero_the_ratio_is_one(case, precision):
    cls, settings, env = AGENTS[case]
    model, data = small_ppo(agent=cls(**settings), learning_rate=0), small_data(env, rollouts=3)
    model.build(data)
    torch.nn.init.normal_(
        model.agent.actor_output.weight, std=0.2
    )  # or any input would give one output
    tolerance = 1e-4 if precision == "32-true" else 0.05
    for row in fit(model, data, precision=precision):
        assert row["policy/first_ratio_error"] < tolerance
        assert abs(row["policy/kl"]) < tolerance / 10


def test_a_dropped_mask_shows_in_the_first_ratio():
    row = fit(small_ppo(agent=ForgetsMask()), small_data(Masked))[0]
    assert row["policy/first_ratio_error"] == pytest.approx(0.5, abs=0.01)


def test_batch_norm_statistics_move_after_the_update():
    model = small_ppo(agent=NoisyLayers())
    fit(model, small_data(rollouts=3))
    assert model.agent.actor_tower.body[1].num_batches_tracked == 3


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("encoders", [None, {"observation": Damped(2)}])
def test_numpy_acting_equals_torch_acting(env, activation, encoders):
    model, data = (
        small_ppo(agent=ActorCritic(activation=activation, encoders=encoders), learning_rate=0.01),
        small_data(env),
    )
    fit(model, data)
    agent, state = model.agent, model.agent.initial_state(4)
    observation = {"observation": 3 * torch.randn(4, data.spaces.observation[0].size).numpy()}
    with torch.no_grad():
        actors = [
            make(agent, 1, state, torch.Generator()) for make in (ActorCritic.actor, Agent.actor)
        ]
        assert isinstance(actors[0], NumpyActor)
        assert_close(*(actor(observation, None, None) for actor in actors))
        assert_close(*(actor.finish()[0].to_dict() for actor in actors))


@pytest.mark.parametrize(("like", "gain"), [(1, 0.25), (4, 1), (16, 1)])
def test_damping_shrinks_only_a_longer_vector(like, gain):
    encoder, values = Damped(like), torch.randn(2, 4)
    assert encoder.build(small_data("CartPole-v1").spaces.observation[0]) == 4
    assert_close(encoder(values), gain * values)


def test_the_environment_gets_the_clipped_action_and_the_batch_keeps_the_sample():
    agent = ActorCritic(initial_log_std=1)
    batch = agent.annotate(collect(small_data(Counter, info_keys=["received"]), agent))
    action, (mean, log_std) = batch["action"][..., 0], batch["old_distribution"].unbind(-1)
    assert action.max() > 3
    assert_close(batch["info", "received"], action.clamp(-1, 1))
    assert_close(
        batch["old_log_prob"], torch.distributions.Normal(mean, log_std.exp()).log_prob(action)
    )


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("memory", ["lstm", "gru"])
def test_recurrent_values_equal_a_replay_of_each_episode(memory, shared):
    data = small_data(
        Counter, num_envs=1, rollout_steps=4, env_kwargs={"lengths": [3, 2], "truncate": True}
    )
    agent = ActorCritic(memory=memory, shared=shared, sequence_length=2, value_head=None)
    rollouts = collect(data, agent, rollouts=2).split(4, 1)
    batch = torch.cat([agent.annotate(rollout.clone()) for rollout in rollouts], 1)

    tower, state, replayed = agent.actor_tower if shared else agent.critic_tower, None, []
    for count in range(4):
        state = torch.zeros(1, tower.state_size) if state is None else state
        features, state = tower(
            agent.normalize({"observation": torch.tensor([[float(count)]])}), state
        )
        replayed.append(agent.critic_output(features)[0, 0])
    counts = torch.tensor([0, 1, 2, 0, 1, 0, 1, 2])
    assert_close(batch["old_value"][0], torch.stack(replayed)[counts])
    assert_close(batch["next_value"][0], torch.stack(replayed)[counts + 1])
    assert_close(agent(batch.reshape(-1, 2))["value"].flatten(), batch["old_value"][0])


def test_critic_only_entries_reach_only_the_value():
    agent = ActorCritic(critic_only=["secret"], value_head=None)
    batch = agent.annotate(collect(small_data(Recall), agent))
    changed = batch.clone()
    unpack(changed["observation"], "observation")["secret"] += 1
    assert torch.equal(agent(batch)["log_prob"], agent(changed)["log_prob"])
    assert not torch.equal(agent(batch)["value"], agent(changed)["value"])


@pytest.mark.parametrize("backend", ["sync", "async"])
@pytest.mark.parametrize("source", ["info", "observation", "method"])
def test_masks_are_found_and_obeyed_and_may_be_empty_at_the_end(source, backend):
    data = small_data(Masked, env_kwargs={"source": source, "dead_end": 3}, backend=backend)
    assert fit(small_ppo(), data)[0]["policy/entropy"] == pytest.approx(0.693, abs=0.005)
    assert data.spaces.mask_source == source


def test_a_step_with_every_action_masked_is_named():
    with pytest.raises(SimulatorError, match="environment 0 masked every action at its step 2"):
        fit(small_ppo(), small_data(Masked, env_kwargs={"dead_end": 2}))


def test_a_minibatch_that_splits_a_sequence_is_refused():
    model = small_ppo(agent=ActorCritic(memory="gru", sequence_length=48), minibatch_size=4096)
    with pytest.raises(SettingError, match="multiple of 48, such as 4080"):
        model.build(small_data(num_envs=100, rollout_steps=48))
