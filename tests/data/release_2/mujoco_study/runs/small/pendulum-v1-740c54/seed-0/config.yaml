seed_everything: 0
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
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
      class_path: ppo_lightning.DampedActorCritic
      init_args:
        observations: 17
        actions: 6
        least_noise: 0.75
        hidden_sizes:
        - 128
        - 128
        activation: tanh
        initial_log_std: -0.7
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
    transforms:
    - class_path: ppo_lightning.ScaleRewards
      init_args:
        limit: 10.0
    estimator:
      class_path: ppo_lightning.GAE
      init_args:
        gamma: 0.99
        gae_lambda: 0.92
    policy_loss:
      class_path: ppo_lightning.ClipLoss
      init_args:
        epsilon: 0.2
        epsilon_high: null
        average_over: tokens
    value_loss:
      class_path: ppo_lightning.ValueLoss
      init_args:
        weight: 0.25
        clip: null
    entropy:
      class_path: ppo_lightning.EntropyBonus
      init_args:
        weight: 0.0
    extra_objectives: null
    streams: null
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.001
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.0
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    learning_rate: 0.0006
    schedules:
      learning_rate:
        class_path: ppo_lightning.Linear
        init_args:
          end: 0.0
          until: 1.0
    update_epochs: 1
    minibatch_size: 256
    accumulation: 1
    max_grad_norm: 0.5
    max_kl: null
    normalize_advantages: true
    recompute_advantages: true
    critic_warmup_steps: 0
    compile: false
data:
  class_path: ppo_lightning.GymRollouts
  init_args:
    env_id: Pendulum-v1
    env_kwargs: null
    num_envs: 2
    rollout_steps: 200
    total_steps: 400
    backend: sync
    num_workers: null
    worker_timeout: 60.0
    wrappers: []
    info_keys: []
    drop: []
    use_masks: true
    signals: []
checkpoint_seconds: 60.0
eval_every: null
eval_episodes: 10
variant: small
report: false
threads: null
