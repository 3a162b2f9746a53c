from functools import partial

import numpy as np
import pytest
import torch
from exported import runner
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, flatten
from helpers import cli, fit, small_data, small_ppo
from toy_envs import AnySpaces, Recall

from ppo_lightning import ActorCritic, Attention, NormalizedValue, Policy, PPOError, load_policy

MIXED = Dict(image=Box(0, 255, (6, 6, 3), np.uint8), inner=Dict(code=Discrete(2, start=5)))
CASES = {
    "bounds": (partial(AnySpaces, Box(99, 101, (3,)), Box(0, 0.1, (2,))), {}, ["observation"]),
    "nested": (
        partial(AnySpaces, MIXED, Dict(a=Discrete(2, start=5), b=MultiDiscrete([2, 3]))),
        {},
        ["image", "inner/code"],
    ),
    "memory and masks": (
        Recall,
        {"memory": "lstm", "critic_only": ["secret"]},
        ["cue", "action_mask", "recurrent_state"],
    ),
    "attention": (
        Recall,
        {"memory": Attention(3), "value_head": NormalizedValue(), "shared": True},
        ["cue", "secret", "action_mask", "recurrent_state"],
    ),
}


@pytest.mark.parametrize(
    ("case", "path"), list(zip(CASES, ["policy.pt2", "policy.onnx"] * 2, strict=True))
)
def test_an_exported_policy_equals_predict(case, path):
    make, settings, names = CASES[case]
    model = small_ppo(agent=ActorCritic(**settings), learning_rate=0.05)
    fit(model, small_data(make))
    model.trainer.save_checkpoint("saved.ckpt")
    assert cli("export", "saved.ckpt", "--output", path) == 0

    run, policy, env = runner(path), load_policy("saved.ckpt"), make()
    for rows in (1, 3):
        policy.reset()
        state = np.zeros((rows, 3 * 65 if case == "attention" else 128), np.float32)
        for seed in range(5):
            observation, info = env.reset(seed=seed)
            mask = info.get("action_mask", {}).get("door")
            values = {entry.name: entry.pick(observation) for entry in policy.inputs} | {
                "action_mask": mask
            }
            feed = {
                name: state if name == "recurrent_state" else np.stack([values[name]] * rows)
                for name in names
            }
            outputs = run(feed)
            state = outputs.get("next_recurrent_state")
            actions = (
                policy.spaces.nest_action(outputs, rows - 1),
                policy.predict(observation, action_mask=mask),
            )
            np.testing.assert_allclose(*(flatten(env.action_space, a) for a in actions), atol=1e-5)


def test_exporting_a_live_policy_leaves_its_weights_gradients_and_memory():
    model = small_ppo(agent=ActorCritic(hidden_sizes=[4], memory="gru", memory_size=4))
    model.build(small_data())
    policy, observation = Policy(model.agent, model.spaces), np.float32([1, 2, 3, 4])
    policy.predict(observation)
    model.agent.train()
    next(model.agent.parameters()).requires_grad_(False)
    for parameter in model.agent.parameters():
        parameter.grad = torch.ones_like(parameter)

    def seen():
        weights = [(w.detach().clone(), w.grad, w.requires_grad) for w in model.agent.parameters()]
        modes = [layer.training for layer in model.agent.modules()]
        return weights, modes, policy.state.clone(), torch.get_rng_state()

    before = seen()
    names = policy.export("policy.pt2")
    torch.testing.assert_close(seen(), before, rtol=0, atol=0)
    assert names["inputs"] == ["observation", "recurrent_state"]
    feed = {"observation": observation[None], "recurrent_state": policy.state.numpy()}
    outputs = runner("policy.pt2")(feed)
    assert outputs["action"] == policy.predict(observation)
    np.testing.assert_allclose(outputs["next_recurrent_state"], policy.state, atol=1e-6)
    for path, settings in [("a.txt", {}), ("a.pt2", {"team": "x"}), ("a.pt2", {"adapter": True})]:
        with pytest.raises(PPOError, match=r"leave it out|must end in"):
            policy.export(path, **settings)
