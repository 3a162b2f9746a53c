# POPGym's RepeatPreviousEasy: name the suit of the card seen four steps ago. A perfect episode
# scores 1 and guessing -0.5. Compare with --model.agent.memory=null.
data:
  env_id: popgym:popgym-RepeatPreviousEasy-v0
  num_envs: 16
  rollout_steps: 64
  total_steps: 100_000
model:
  agent:
    memory: gru
    hidden_sizes: [32]
    shared: true
    value_head: null  # one linear output
  transforms: [ScaleRewards]
  estimator:
    gamma: 0.8
    gae_lambda: 0.5
  learning_rate: 5e-3
  schedules:
    learning_rate: Linear
  update_epochs: 4
  minibatch_size: 256
