# A critic that reads the game's state (MAPPO), and one that sees what its agent sees.
base: spread
envs: [mpe2.simple_spread_v4]
seeds: [0, 1, 2]
variants:
  state: {}
  observation:
    data: {use_state: false}
