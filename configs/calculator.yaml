# Tunes SmolLM2-135M-Instruct on word problems that each need one of three tools.
# Needs the language extra. prompts/make_calculator.py wrote the prompts.
# Start it --init_from a run of calculator_format, since the untuned model never calls a tool.
data:
  class_path: TokenRollouts
  init_args:
    prompts: prompts/calculator.jsonl
    eval_prompts: prompts/calculator_held_out.jsonl
    reward: ppo_lightning.language.answers.last_number
    tools:
      - ppo_lightning.language.arithmetic.add
      - ppo_lightning.language.arithmetic.subtract
      - ppo_lightning.language.arithmetic.multiply
    num_envs: 64
    responses_per_prompt: 8
    rollout_steps: 40
    total_steps: 120_000
model:
  agent:
    class_path: LanguageAgent
    init_args:
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      chat_template: prompts/tools.jinja  # its own has no tools
      lora_rank: 16
      frozen_dtype: bfloat16
      responses_per_pass: 64
  transforms: []  # not the Cloning of the run that it starts from
  # Or the model settles on one tool before it has learned to tell the problems apart.
  extra_objectives:
    reference_kl: {class_path: ReferenceKLLoss, init_args: {beta: 0.3}}
  estimator: GroupBaseline
  value_loss: null
  entropy: null
  normalize_advantages: false
  learning_rate: 8e-5
  update_epochs: 1
  minibatch_size: 2560  # the whole rollout: 64 responses of 40 tokens
  max_grad_norm: 1.0
trainer:
  precision: bf16-mixed
