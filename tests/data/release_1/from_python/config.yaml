# Made in Python: a description, not a config for fit.
agent:
  class_path: ppo_lightning.agents.actor_critic.ActorCritic
  init_args:
    activation: tanh
    continuous_head: gaussian
    critic_only: []
    encoders: null
    freeze_normalizer: false
    hidden_sizes:
    - 4
    initial_log_std: 0.0
    memory: null
    memory_size: 64
    normalize_observations: true
    orthogonal_init: true
    rescale_actions: true
    sequence_length: 16
    shared: null
data:
  class_path: ppo_lightning.rollouts.gym_rollouts.GymRollouts
  init_args:
    backend: sync
    drop: []
    env_id: Pendulum-v1
    env_kwargs: null
    info_keys: []
    num_envs: 2
    num_workers: null
    rollout_steps: 16
    total_steps: 128
    use_masks: true
    worker_timeout: 60.0
    wrappers: []
