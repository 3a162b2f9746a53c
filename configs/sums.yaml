# Tunes SmolLM2-135M-Instruct to add two numbers from 1 to 29. Needs the language extra.
# prompts/make_sums.py wrote the prompts.
data:
  class_path: TokenRollouts
  init_args:
    prompts: prompts/sums.csv
    eval_prompts: prompts/sums_held_out.csv
    reward: ppo_lightning.language.answers.last_number
    num_envs: 64
    responses_per_prompt: 8
    drop_equal_groups: true
    max_refills: 2
    rollout_steps: 16
    total_steps: 130_000
model:
  agent:
    class_path: LanguageAgent
    init_args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      lora_rank: 16
      responses_per_pass: 64
  estimator: GroupBaseline
  policy_loss:
    average_over: responses
  value_loss: null
  entropy: null
  normalize_advantages: false
  learning_rate: 4e-4
  schedules:
    learning_rate: Linear
  update_epochs: 1
  minibatch_size: 1024  # the whole rollout: 64 responses of 16 tokens
  accumulation: 2
  max_grad_norm: 1.0
