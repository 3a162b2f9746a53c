# The PPO paper's Atari settings (arXiv 1707.06347, Table 5), with the standard preprocessing.
# Choose the game with --data.env_id. For EnvPool, add --config atari_envpool after this one.
data:
  env_id: ALE/Breakout-v5
  env_kwargs: {frameskip: 1, repeat_action_probability: 0.0, obs_type: grayscale}
  wrappers:
    - AtariPreprocessing
    - ppo_lightning.rollouts.atari.EpisodicLife
    - ppo_lightning.rollouts.atari.FireOnReset
    - {class_path: FrameStackObservation, init_args: {stack_size: 4}}
  num_envs: 8
  rollout_steps: 128
  total_steps: 10_000_000
model:
  agent:
    hidden_sizes: []
    value_head: null  # one linear output
  transforms: [ClipRewards]
  policy_loss:
    epsilon: 0.1
  value_loss:
    weight: 1.0
  entropy:
    weight: 0.01
  optimizer:
    class_path: torch.optim.Adam
    init_args: {eps: 1e-5}
  learning_rate: 2.5e-4
  schedules:
    learning_rate: Linear
    policy_loss/epsilon: Linear
  update_epochs: 3
  minibatch_size: 256
