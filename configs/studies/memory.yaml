# Naming the card from 32 steps ago. The GRU also gets sequences long enough to reach it.
base: memory
envs: ["popgym:popgym-RepeatPreviousMedium-v0"]
seeds: [0, 1, 2]
variants:
  attention:
    model: {learning_rate: 2e-3, agent: {memory: {class_path: Attention, init_args: {window: 48}}}}
  gru:
    model: {learning_rate: 2e-3, agent: {sequence_length: 64}}
