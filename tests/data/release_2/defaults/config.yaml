# Made in Python: a description, not a config for fit.
agent:
  class_path: ppo_lightning.agents.actor_critic.ActorCritic
  init_args:
    hidden_sizes:
    - 64
    - 64
    activation: tanh
    initial_log_std: 0.0
    orthogonal_init: true
    normalize_observations: true
    freeze_normalizer: false
    shared: null
    continuous_head: gaussian
    rescale_actions: true
    memory: null
    memory_size: 64
    sequence_length: 16
    encoders: null
    critic_only: []
    value_head: null
data:
  class_path: ppo_lightning.rollouts.gym_rollouts.GymRollouts
  init_args:
    env_id: Pendulum-v1
    env_kwargs: null
    num_envs: 2
    rollout_steps: 16
    total_steps: 128
    backend: sync
    num_workers: null
    worker_timeout: 60.0
    wrappers: []
    info_keys: []
    drop: []
    use_masks: true
    signals: []
