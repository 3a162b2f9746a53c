# Tic-tac-toe by self-play. Without a large entropy bonus it soon plays only a few lines.
data:
  class_path: PettingZooRollouts
  init_args:
    env_id: pettingzoo.classic.tictactoe_v3
    opponents: SelfPlay
    num_envs: 64
    rollout_steps: 16
    total_steps: 600_000
model:
  agent:
    hidden_sizes: [128, 128]
    activation: relu
    normalize_observations: false
    encoders: {observation: Flatten}
    value_head: null  # one linear output
  estimator:
    gamma: 1
    gae_lambda: 0.8
  entropy:
    weight: 0.1
  learning_rate: 2e-3
  schedules:
    learning_rate: Linear
  update_epochs: 4
  minibatch_size: 512
