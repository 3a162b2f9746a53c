# Lay this over mujoco_basic. Each update trains on the last four rollouts, in smaller steps.
data:
  rollout_steps: 64
model:
  agent:
    init_args:
      critic_activation: relu
  transforms: [ScaleRewards, ReuseRollouts]
  estimator:
    gamma: 0.995
    gae_lambda: 0.85
  policy_loss:
    epsilon: 0.15
  entropy:
    weight: 0.002
  learning_rate: 4e-4
  schedules:
    learning_rate: Linear
    entropy/weight: Linear
  update_epochs: 3
