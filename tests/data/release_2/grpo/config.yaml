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
      class_path: ppo_lightning.LanguageAgent
      init_args:
        model: tiny
        critic_model: null
        shared: false
        reference: true
        lora_rank: 2
        lora_alpha: null
        lora_targets: null
        frozen_dtype: float32
        temperature: 1.0
        chat_template: true
        responses_per_pass: 16
        stop: null
        gradient_checkpointing: false
    transforms: []
    estimator:
      class_path: ppo_lightning.GroupBaseline
      init_args:
        standardize: true
        leave_one_out: false
    policy_loss:
      class_path: ppo_lightning.ClipLoss
      init_args:
        epsilon: 0.2
        epsilon_high: null
        average_over: responses
    value_loss: null
    entropy: null
    extra_objectives:
      reference_kl:
        class_path: ppo_lightning.ReferenceKLLoss
        init_args:
          beta: 0.04
          weigh_by_ratio: true
          average_over: responses
    streams: null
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
    normalize_advantages: false
    recompute_advantages: false
    critic_warmup_steps: 0
    compile: auto
data:
  class_path: ppo_lightning.TokenRollouts
  init_args:
    prompts: prompts.txt
    reward: second_parts.goodness
    eval_prompts: null
    num_envs: 8
    rollout_steps: 4
    total_steps: 96
    unfinished_penalty: 0.0
    responses_per_prompt: 8
    drop_equal_groups: false
    max_refills: 3
    long_prompts: refuse
    max_prompt_tokens: null
checkpoint_seconds: 60.0
eval_every: null
eval_episodes: 10
variant: null
report: false
threads: null
