"""Games that are small enough to work out by hand."""

import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from pettingzoo import AECEnv, ParallelEnv
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase


class Race(AECEnv):
    """Moves go a, b, a, whatever is played. Move n pays the other player n; a's last wins 10."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("a", "b")

    def __init__(self, forgetful=False):
        self.forgetful = forgetful

    def observation_space(self, agent):
        return Discrete(4)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents, self.agent_selection, self.moves = ["a", "b"], "a", 0
        self.rewards, self._cumulative_rewards = {"a": 0, "b": 0}, {"a": 0, "b": 0}
        self.terminations, self.truncations = {"a": False, "b": False}, {"a": False, "b": False}
        self.infos = {"a": {}, "b": {}}

    def observe(self, agent):
        return self.moves

    def step(self, action):
        mover, other = ("a", "b") if self.agent_selection == "a" else ("b", "a")
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self.rewards = {mover: 0, other: self.moves}
        if not self.forgetful:
            self._cumulative_rewards[mover] = 0
        if self.moves == 3:
            self.rewards, self.terminations = {"a": 10, "b": -10}, {"a": True, "b": True}
        self._accumulate_rewards()
        self.agent_selection = other


class Fold(Race):
    """If ``a`` plays 0, it loses before ``b`` has moved. Otherwise ``b`` moves, and loses."""

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.agent_selection = "b" if mover == "a" else "a"
        if mover == "b" or action == 0:
            self.rewards = {mover: -1, self.agent_selection: 1}
            self.terminations = {"a": True, "b": True}
            self._accumulate_rewards()


class Shifts(ParallelEnv):
    """Four steps. ``early`` is terminated by the second, and ``late`` joins for the last."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("all_day", "early", "late")
    state_space = Box(0, 99, (1,))

    def __init__(self, fault=None):
        self.fault = fault

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Box(-1, 1, (1,))

    def state(self):
        return np.float32([10 * self.time])

    def reset(self, seed=None, options=None):
        self.agents, self.time = ["all_day", "early"], 0
        observations = {agent: np.float32([0]) for agent in self.agents}
        return observations if self.fault == "reset" else (observations, {})

    def step(self, actions):
        assert sorted(actions) == self.agents
        self.time += 1
        present = self.agents + ["late"] * (self.time == 3)
        terminated = {agent: agent == "early" and self.time == 2 for agent in present}
        truncated = dict.fromkeys(present, self.time == 4)
        self.agents = [agent for agent in present if not (terminated[agent] or truncated[agent])]
        observations = {agent: np.float32([self.time]) for agent in present}
        rewards = dict.fromkeys(actions, np.nan if self.fault == "nan" else self.time)
        if self.fault == "stays":
            self.agents = present
        if self.fault == "vanishes":
            terminated = {}
        if self.fault == "blind":
            del observations["all_day"]
        infos = {agent: {"cost": 1} for agent in actions}
        result = observations, rewards, terminated, truncated, infos
        return result[:4] if self.fault == "four" else result


class Parts(ParallelEnv):
    """One step. Each is paid for its own thing: ``left`` for 0, ``right`` for 1, ``dial`` for 1."""

    metadata = {}  # noqa: RUF012
    possible_agents = ("left", "dial", "right")

    def observation_space(self, agent):
        return Box(0, 1, (2,)) if agent == "dial" else Discrete(2)

    def action_space(self, agent):
        return Box(-1, 1, (1,)) if agent == "dial" else Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        infos = {agent: {"action_mask": np.int8([1, 1, 0])} for agent in ("left", "right")}
        return {"left": 0, "dial": np.float32([0, 1]), "right": 0}, infos

    def step(self, actions):
        assert all(self.action_space(agent).contains(action) for agent, action in actions.items())
        assert max(actions["left"], actions["right"]) < 2
        rewards = {
            "left": 1 - actions["left"],
            "right": actions["right"],
            "dial": actions["dial"][0],
        }
        self.agents = []
        return {}, rewards, dict.fromkeys(actions, True), {}, {}


TEAMS = {"pair": ["left", "right"], "single": "d*"}


class Choir(EnvBase):
    """A TorchRL game of two steps for two singers. Each may sing only its own number, or rest."""

    group_map = {"singers": ["low", "high"]}  # noqa: RUF012

    def __init__(self, device="cpu"):
        super().__init__(batch_size=[2], device=device)
        own = {
            "observation": Unbounded((2, 2, 1)),
            "action_mask": Binary(3, (2, 2, 3), dtype=torch.bool),
        }
        self.observation_spec = Composite(
            singers=Composite(own, shape=(2, 2)), state=Unbounded((2, 1)), shape=(2,)
        )
        self.action_spec = Composite(
            singers=Composite(action=Categorical(3, (2, 2)), shape=(2, 2)), shape=(2,)
        )

    def _at(self, time):
        mask = torch.tensor([[[1, 0, 1], [0, 1, 1]]] * 2, device=self.device).bool()
        own = TensorDict(
            observation=time[:, None].repeat(1, 2, 1), action_mask=mask, batch_size=[2, 2]
        )
        return TensorDict(singers=own, state=-time, batch_size=[2])

    def _reset(self, tensordict):
        return self._at(torch.zeros(2, 1, device=self.device))

    def _step(self, tensordict):
        time = 1 - tensordict["state"]
        reward = (tensordict["singers", "action"] < 2).sum(1, keepdim=True).float()
        return self._at(time).update({"reward": reward, "done": time == 2, "terminated": time == 2})

    def _set_seed(self, seed):
        pass


class Payout(ParallelEnv):
    """One step, which pays a row of ``table``: each in turn, from the game's ``index`` on."""

    metadata = {}  # noqa: RUF012

    def __init__(self, table, index=0):
        self.table, self.next = table, index
        self.possible_agents = [f"p{seat}" for seat in range(len(table[0]))]

    def observation_space(self, agent):
        return Discrete(2)

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        rewards = dict(zip(self.agents, self.table[self.next % len(self.table)], strict=True))
        self.agents, self.next = [], self.next + 1
        costs = {agent: {"cost": reward} for agent, reward in rewards.items()}
        return {}, rewards, dict.fromkeys(actions, True), {}, costs


class Duel(Choir):
    """A batched game in which the singers share a prize of 1 a step."""

    def __init__(self):
        super().__init__()
        own = Composite(reward=Unbounded((2, 2, 1)), shape=(2, 2))
        self.reward_spec = Composite(singers=own, shape=(2,))

    def _step(self, tensordict):
        share = 0.1 + 0.3 * tensordict["singers", "action"][:, :1]
        after = super()._step(tensordict).exclude("reward")
        return after.set(("singers", "reward"), torch.cat([share, 1 - share], 1)[..., None])


class Relay(Race):
    """``order`` says who makes each move. A move pays its own player 1, and costs it 2."""

    def __init__(self, order="ababababab"):
        self.order = order

    def observation_space(self, agent):
        return Box(0, 99, (1,))

    def observe(self, agent):
        return np.float32([self.moves])

    def reset(self, seed=None, options=None):
        super().reset()
        self.agent_selection = self.order[0]

    def step(self, action):
        mover = self.agent_selection
        if self.terminations[mover]:
            return self._was_dead_step(action)
        self.moves += 1
        self._cumulative_rewards[mover] = 0
        self.rewards, self.infos[mover] = {"a": 0, "b": 0, mover: 1}, {"cost": 2}
        self._accumulate_rewards()
        if self.moves == len(self.order):
            self.terminations = {"a": True, "b": True}
        else:
            self.agent_selection = self.order[self.moves]


class Tag(EnvBase):
    """A batched game for ``fox`` and ``hare``. Each step pays an agent its action, of 0, 1 or 2.

    The copy with number n lasts ``3 + n`` steps, and is then truncated. ``hare`` is in play from
    step ``hare[0]`` until step ``hare[1]``, and gets nonsense while it is out. ``tells`` has the
    entries that say so. With ``forced``, masks leave ``fox`` only 2, and ``hare`` only 1.
    """

    group_map = {"all": ["fox", "hare"]}  # noqa: RUF012

    def __init__(self, hare=(0, 99), tells=(), forced=True, device="cpu", render_mode=None):
        super().__init__(batch_size=[2], device=device)
        self.hare, self.tells, self.forced, self.render_mode = hare, tells, forced, render_mode
        flag = Binary(1, (2, 2, 1), dtype=torch.bool)
        own = {"observation": Unbounded((2, 2, 1)), "action_mask": Binary(3, (2, 2, 3))}
        own |= {"mask": Categorical(2, (2, 2), dtype=torch.bool)} if "mask" in tells else {}
        self.observation_spec = self._grouped(own).set("time", Unbounded((2, 1)))
        self.action_spec = self._grouped({"action": Categorical(3, (2, 2))})
        self.reward_spec = self._grouped({"reward": Unbounded((2, 2, 1))})
        ends = self._grouped({"done": flag}) if "done" in tells else Composite(shape=(2,))
        for key in ("done", "terminated", "truncated"):
            ends[key] = Binary(1, (2, 1), dtype=torch.bool)
        self.full_done_spec = ends

    def _grouped(self, specs):
        return Composite(all=Composite(specs, shape=(2, 2)), shape=(2,))

    def _at(self, time):
        self.time = time
        always = torch.ones_like(time, dtype=torch.bool)
        present = torch.cat([always, (time >= self.hare[0]) & (time < self.hare[1])], 1)
        done = torch.cat([~always, time == self.hare[1]], 1)
        allowed = torch.tensor([[0, 0, 1], [0, 1, 0]], device=self.device).bool() | (
            not self.forced
        )
        own = {
            "observation": torch.where(present | done, time, torch.nan)[..., None],
            "action_mask": allowed & present[..., None],
        }
        told = {"mask": present, "done": done[..., None]}
        own |= {key: told[key] for key in self.tells}
        return TensorDict(all=TensorDict(own, [2, 2]), time=time, batch_size=[2])

    def _reset(self, tensordict):
        return self._at(torch.zeros(2, 1, device=self.device))

    def _step(self, tensordict):
        after = self._at(tensordict["time"] + 1)
        over = after["time"] == torch.tensor([[3], [4]], device=self.device)
        after["all", "reward"] = tensordict["all", "action"][..., None].float()
        after["all", "info", "cost"] = torch.ones(2, 2, 1, device=self.device)
        return after.update({"done": over, "truncated": over, "terminated": over & False})

    def _set_seed(self, seed):
        pass

    def render(self):
        """Each copy's picture is as bright as its time."""
        if self.render_mode == "rgb_array":
            return (50 * self.time).to(torch.uint8).reshape(2, 1, 1, 1).expand(2, 16, 16, 3)
