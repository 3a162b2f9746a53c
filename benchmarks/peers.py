"""Runs one peer on one workload, and writes times.json: when each iteration ended.

It runs in the peers' own environment, so it does not import ppo_lightning.
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
from workloads import WORKLOADS, Workload


def simulator(load: Workload, rollouts: int) -> list[float]:
    """Random actions drawn beforehand, with no checker, no vector wrapper and nothing stored."""
    envs = [gym.make(load.env_id, disable_env_checker=True) for _ in range(load.num_envs)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    actions = [[env.action_space.sample() for env in envs] for _ in range(load.rollout_steps)]
    times = []
    for _ in range(rollouts):
        for row in actions:
            for env, action in zip(envs, row, strict=True):
                _, _, terminated, truncated, _ = env.step(action)
                if terminated or truncated:
                    env.reset()
        times.append(time.time())
    return times


def baselines(load: Workload, rollouts: int, jax: bool = False) -> list[float]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.env_util import make_atari_env, make_vec_env
    from stable_baselines3.common.vec_env import VecFrameStack

    times = []

    class Clock(BaseCallback):
        def _on_step(self) -> bool:
            return True

        def _on_rollout_start(self) -> None:
            times.append(time.time())

    settings = {
        "n_steps": load.rollout_steps,
        "n_epochs": load.epochs,
        "batch_size": load.minibatch_size,
    }
    if load.env_id.startswith("ALE/"):
        import ale_py

        gym.register_envs(ale_py)
        game = {"frameskip": 1, "repeat_action_probability": 0.0}
        env = VecFrameStack(make_atari_env(load.env_id, load.num_envs, env_kwargs=game), 4)
        model = PPO("CnnPolicy", env, seed=0, **settings)
    elif jax:
        import sbx

        env = make_vec_env(load.env_id, load.num_envs)
        model = sbx.PPO("MlpPolicy", env, seed=0, policy_kwargs={"net_arch": [64, 64]}, **settings)
    else:
        model = PPO("MlpPolicy", make_vec_env(load.env_id, load.num_envs), seed=0, **settings)
    model.learn(rollouts * load.steps, callback=Clock())
    return [*times[1:], time.time()]


def torchrl(load: Workload, rollouts: int) -> list[float]:
    """TorchRL's stock collector, SerialEnv, GAE and ClipPPOLoss."""
    import torch
    from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import DoubleToFloat, GymEnv, SerialEnv, TransformedEnv
    from torchrl.modules import MLP, IndependentNormal, ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    env = SerialEnv(load.num_envs, lambda: GymEnv(load.env_id, categorical_action_encoding=True))
    env = TransformedEnv(env, DoubleToFloat())
    inputs, action = env.observation_spec["observation"].shape[-1], env.action_spec
    if action.dtype.is_floating_point:
        size, keys, distribution = action.shape[-1], ["loc", "scale"], IndependentNormal
        network = torch.nn.Sequential(
            MLP(inputs, size, num_cells=[64, 64]), AddStateIndependentNormalScale(size)
        )
    else:
        keys, distribution = ["logits"], torch.distributions.Categorical
        network = MLP(inputs, action.n, num_cells=[64, 64])
    module = TensorDictModule(network, ["observation"], keys)
    actor = ProbabilisticActor(module, keys, distribution_class=distribution, return_log_prob=True)
    critic = ValueOperator(MLP(inputs, 1, num_cells=[64, 64]))
    estimator, loss = GAE(gamma=0.99, lmbda=0.95, value_network=critic), ClipPPOLoss(actor, critic)
    optimizer, times = torch.optim.Adam(loss.parameters(), 3e-4), []
    for batch in Collector(
        env, actor, frames_per_batch=load.steps, total_frames=rollouts * load.steps
    ):
        with torch.no_grad():
            samples = estimator(batch).reshape(-1)
        for _ in range(load.epochs):
            for indices in torch.randperm(load.steps).split(load.minibatch_size):
                terms = loss(samples[indices])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
        times.append(time.time())
    return times


def rsl_rl(load: Workload, rollouts: int) -> list[float]:
    """It is made for batched GPU simulators; here a thin adapter gives it Gymnasium's."""
    import torch
    from rsl_rl.env import VecEnv
    from rsl_rl.runners import OnPolicyRunner
    from tensordict import TensorDict

    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(load.env_id, load.num_envs, "sync", vector_kwargs=same_step)

    def observed(values: np.ndarray) -> TensorDict:
        return TensorDict(policy=torch.tensor(values).float(), batch_size=[load.num_envs])

    class Adapter(VecEnv):
        num_envs, num_actions, device, cfg = load.num_envs, envs.action_space.shape[1], "cpu", None

        def get_observations(self) -> TensorDict:
            return observed(envs.reset(seed=0)[0])

        def step(self, actions: torch.Tensor) -> tuple:
            after, reward, terminated, truncated, _ = envs.step(actions.numpy().clip(-1, 1))
            done, extras = terminated | truncated, {"time_outs": torch.tensor(truncated)}
            return observed(after), torch.tensor(reward).float(), torch.tensor(done), extras

    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    settings = {
        "num_steps_per_env": load.rollout_steps,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "actor": network | {"distribution_cfg": {"class_name": "GaussianDistribution"}},
        "critic": dict(network),
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": load.epochs,
            "num_mini_batches": load.steps // load.minibatch_size,
            "learning_rate": 3e-4,
            "schedule": "fixed",
            "use_clipped_value_loss": False,
        },
    }
    runner, times = OnPolicyRunner(Adapter(), settings), []
    runner.iteration_callbacks.append(lambda *_: times.append(time.time()))
    runner.learn(rollouts)
    return times


def rejax(load: Workload, rollouts: int) -> list[float]:
    """Gymnax's CartPole and the whole loop in one jitted call, which runs ten iterations."""
    import jax
    from rejax import PPO

    algorithm = PPO.create(
        env="CartPole-v1",
        agent_kwargs={"activation": "tanh", "hidden_layer_sizes": (64, 64)},
        num_envs=load.num_envs,
        num_steps=load.rollout_steps,
        num_epochs=load.epochs,
        num_minibatches=load.steps // load.minibatch_size,
        learning_rate=3e-4,
        max_grad_norm=0.5,
    )
    iterate = jax.jit(
        lambda state: jax.lax.fori_loop(0, 10, lambda _, now: algorithm.train_iteration(now), state)
    )
    state = algorithm.init_state(jax.random.PRNGKey(0))
    for _ in range(2):  # the second call compiles again, for the types that the first gave
        state = jax.block_until_ready(iterate(state))
    times = [time.time()]
    while len(times) < rollouts:
        state = jax.block_until_ready(iterate(state))
        times += np.linspace(times[-1], time.time(), 11)[1:].tolist()
    return times


def rltools(load: Workload, rollouts: int) -> list[float]:
    """C++ that calls Gymnasium's environments. It has only Box actions, so a sign is the push."""
    from rltools import PPO

    def make() -> gym.Env:
        env = gym.make(load.env_id, disable_env_checker=True)
        if isinstance(env.action_space, gym.spaces.Discrete):
            box = gym.spaces.Box(-1, 1, (1,))
            env = gym.wrappers.TransformAction(env, lambda action: int(action[0] > 0), box)
        env.reset(seed=0)
        return env

    state = PPO(
        make,
        interface_name=f"{load.num_envs}_{load.rollout_steps}",
        enable_evaluation=False,
        STEP_LIMIT=100_000,
        N_ENVIRONMENTS=load.num_envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=load.rollout_steps,
        N_EPOCHS=load.epochs,
        BATCH_SIZE=load.minibatch_size,
        ACTOR_ACTIVATION_FUNCTION="TANH",
        CRITIC_ACTIVATION_FUNCTION="TANH",
        EPISODE_STEP_LIMIT=gym.spec(load.env_id).max_episode_steps,
        OPTIMIZER_ALPHA=3e-4,
    ).State(0)
    times = []
    for _ in range(rollouts):
        state.step()
        times.append(time.time())
    return times


if __name__ == "__main__":
    name, load = sys.argv[1], WORKLOADS[sys.argv[2]]
    np.random.seed(0)
    peers = {"simulator": simulator, "sb3": baselines, "torchrl": torchrl, "rsl_rl": rsl_rl}
    peers |= {"rejax": rejax, "rltools": rltools, "sbx": partial(baselines, jax=True)}
    Path("times.json").write_text(json.dumps(peers[name](load, int(sys.argv[3]))))
