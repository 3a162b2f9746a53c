import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.agents.passes import in_micro_batches, micro_batch_size
from ppo_lightning.batch import pack, unpack
from ppo_lightning.rollouts.recording import SENT, without_values
from ppo_lightning.spaces import MASK


@torch.no_grad()
def replay(
    agent: Agent,
    steps: TensorDict,
    local_state: dict[str, Tensor],
    key: str = "memory",
    generator: torch.Generator | None = None,
) -> TensorDict:
    """What an agent records on given ``[B, T]`` steps, but for any value.

    ``local_state`` carries its memory on, under ``key``. With a ``generator`` it draws actions,
    and also gives them as an environment takes them, under ``SENT``.
    """

    def act(step: TensorDict, state: Tensor) -> tuple[TensorDict, Tensor]:
        observation = unpack(step["observation"], "observation")
        sent, record, state = agent.act(observation, step.get(MASK, None), state, generator)
        if generator is not None:
            record = {**record, SENT: pack(sent, "action", step.batch_size)}
        return without_values(TensorDict(record, step.batch_size)), state

    fresh = agent.initial_state(len(steps))
    if not fresh.numel():
        assert agent.built_for is not None
        size = micro_batch_size(agent.built_for[0].observation)
        flat = in_micro_batches(
            lambda part: act(part, agent.initial_state(len(part)))[0], steps.reshape(-1), size
        )
        return flat.reshape(steps.batch_size)
    state, records = local_state.get(key, fresh), []
    for step in steps.unbind(1):
        record, after = act(step, torch.where(step["is_init"][:, None], fresh, state))
        is_valid = step.get("valid", torch.ones_like(step["is_init"]))
        state = torch.where(is_valid[:, None], after, state)
        records.append(record)
    local_state[key] = state
    return torch.stack(records, 1)
