# mpe2's simple_spread: three agents cover three landmarks. The critic reads the game's state
# (MAPPO); compare with --data.use_state=false.
data:
  class_path: PettingZooRollouts
  init_args:
    env_id: mpe2.simple_spread_v4
    use_state: true
    num_envs: 32
    rollout_steps: 25
    total_steps: 600_000
model:
  agent:
    hidden_sizes: [128, 128]
    value_head: NormalizedValue
  estimator:
    gamma: 0.9
    gae_lambda: 0.8
  entropy:
    weight: 0.01
  learning_rate: 1e-3
  schedules:
    learning_rate: Linear
  update_epochs: 6
  minibatch_size: 400
