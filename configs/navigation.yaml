# VMAS's navigation: three agents each go to a goal of their own, in 256 games at once.
# The critic sees all that they observe.
data:
  class_path: PettingZooRollouts
  init_args:
    env_id: vmas:navigation
    env_kwargs: {n_agents: 3, max_steps: 100}
    use_state: true
    num_envs: 256
    rollout_steps: 32
    total_steps: 1_200_000
model:
  agent:
    hidden_sizes: [128, 128]
    initial_log_std: -0.5
    value_head: NormalizedValue
  estimator:
    gae_lambda: 0.9
  learning_rate: 1e-3
  schedules:
    learning_rate: Linear
  update_epochs: 5
  minibatch_size: 1024
