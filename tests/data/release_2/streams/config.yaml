seed_everything: 1
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: null
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: ppo_lightning.PPO
  init_args:
    agent:
      class_path: ppo_lightning.ActorCritic
      init_args:
        hidden_sizes:
        - 4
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
        value_head:
          class_path: ppo_lightning.NormalizedValue
          init_args:
            rate: 0.1
    transforms:
    - class_path: ppo_lightning.ScaleRewards
      init_args:
        limit: 10.0
    - class_path: ppo_lightning.RND
      init_args:
        weight: 0.5
        gamma: 0.99
        features: 4
        entries: []
    estimator:
      class_path: ppo_lightning.GAE
      init_args:
        gamma: 0.99
        gae_lambda: 0.95
    policy_loss:
      class_path: ppo_lightning.ClipLoss
      init_args:
        epsilon: 0.2
        epsilon_high: null
        average_over: tokens
    value_loss:
      class_path: ppo_lightning.ValueLoss
      init_args:
        weight: 0.5
        clip: null
    entropy:
      class_path: ppo_lightning.EntropyBonus
      init_args:
        weight: 0.0
    extra_objectives: null
    streams:
      cost:
        class_path: ppo_lightning.Constraint
        init_args:
          limit: 1.0
          multiplier: 1.0
          rate: 0.2
          reaction: 2.0
          estimator:
            class_path: ppo_lightning.GAE
            init_args:
              gamma: 0.99
              gae_lambda: 0.95
          transforms: []
          value_head:
            class_path: ppo_lightning.NormalizedValue
            init_args:
              rate: 0.1
          value_loss:
            class_path: ppo_lightning.ValueLoss
            init_args:
              weight: 0.5
              clip: null
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
        betas:
        - 0.9
        - 0.999
        eps: 0.001
        weight_decay: 0.0
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    learning_rate: 0.01
    schedules: null
    update_epochs: 2
    minibatch_size: 16
    accumulation: 1
    max_grad_norm: 0.5
    max_kl: null
    normalize_advantages: true
    recompute_advantages: false
    critic_warmup_steps: 0
    compile: auto
data:
  class_path: ppo_lightning.GymRollouts
  init_args:
    env_id: second_parts:StoredToll-v0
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
    signals:
    - cost
checkpoint_seconds: 60.0
eval_every: null
eval_episodes: 10
variant: null
report: false
threads: null
