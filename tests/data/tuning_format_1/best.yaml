# trial-15 beat the starting config on fresh seeds: episode/return differs by 28.88 (16.83 to 40.93). best.yaml holds trial-15.
data:
  class_path: ppo_lightning.GymRollouts
  init_args:
    env_id: CartPole-v1
    env_kwargs: null
    num_envs: 8
    rollout_steps: 32
    total_steps: 8000
    backend: sync
    num_workers: null
    worker_timeout: 60.0
    wrappers: []
    info_keys: []
    drop: []
    use_masks: true
    signals: []
model:
  class_path: ppo_lightning.PPO
  init_args:
    agent:
      class_path: ppo_lightning.ActorCritic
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
        value_head:
          class_path: ppo_lightning.NormalizedValue
          init_args:
            rate: 0.1
    transforms: []
    estimator:
      class_path: ppo_lightning.GAE
      init_args:
        gamma: 0.9999
        gae_lambda: 0.98
    policy_loss:
      class_path: ppo_lightning.ClipLoss
      init_args:
        epsilon: 0.4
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
        weight: 0.1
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
    learning_rate: 0.00113
    schedules: null
    update_epochs: 5
    minibatch_size: 512
    accumulation: 1
    max_grad_norm: 0.5
    max_kl: null
    normalize_advantages: true
    recompute_advantages: false
    critic_warmup_steps: 0
    compile: auto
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
checkpoint_seconds: 60.0
eval_every: null
eval_episodes: 10
threads: null
