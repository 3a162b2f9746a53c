# A W&B sweep: wandb sweep configs/sweeps/cartpole.yaml, then wandb agent SWEEP_ID.
program: ppo_lightning
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - fit
  - --config=cartpole
  - ${args}
method: random
run_cap: 20
metric: {name: episode/return, goal: maximize}
parameters:
  model.learning_rate: {distribution: log_uniform_values, min: 0.0001, max: 0.01}
  model.estimator.gae_lambda: {values: [0.8, 0.9, 0.95]}
  model.policy_loss.epsilon: {values: [0.1, 0.2, 0.3]}
  data.total_steps: {value: 30000}
