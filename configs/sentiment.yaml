# Tunes distilgpt2 toward positive text. Needs the language extra.
data:
  class_path: TokenRollouts
  init_args:
    prompts: prompts/openings.txt
    eval_prompts: prompts/openings_held_out.txt
    reward:
      class_path: ClassifierReward
      init_args:
        model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
        label: positive
    num_envs: 32
    rollout_steps: 16
    total_steps: 25_000
model:
  agent:
    class_path: LanguageAgent
    init_args:
      model: distilbert/distilgpt2
      lora_rank: 16
  transforms:
    - NormalizeScores
    - class_path: ReferenceKL
      init_args: {coefficient: 0.1}
  estimator:
    gamma: 1.0
    gae_lambda: 0.95
  value_loss:
    weight: 0.1
  entropy: null
  learning_rate: 1e-3
  schedules:
    learning_rate: Linear
  update_epochs: 1
  minibatch_size: 128  # 8 responses of 16 tokens
  max_grad_norm: 1.0
