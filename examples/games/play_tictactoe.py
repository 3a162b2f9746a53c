"""Play tic-tac-toe against a trained policy, in the terminal.

ppo-lightning fit --config tictactoe --run_dir runs/tictactoe
python play_tictactoe.py runs/tictactoe [first|second]
"""

import sys

from pettingzoo.classic import tictactoe_v3

from ppo_lightning import load_policy


def ask(observation) -> int:
    planes = observation["observation"].reshape(9, 2)
    cells = [
        "X" if own else "O" if other else str(at + 1) for at, (own, other) in enumerate(planes)
    ]
    print("\n".join(" ".join(cells[row : row + 3]) for row in (0, 3, 6)))
    while (typed := input("You are X. Your cell: ").strip()) not in cells or not typed.isdigit():
        print("Type the number of a free cell.")
    return int(typed) - 1


def play(run: str, order: str = "first") -> None:
    policy, game = load_policy(run), tictactoe_v3.env()
    person = game.possible_agents[["first", "second"].index(order)]
    game.reset()
    for agent in game.agent_iter():
        observation, reward, terminated, truncated, _ = game.last()
        if terminated or truncated:
            if agent == person:
                print({1: "You win.", 0: "A draw.", -1: "You lose."}[reward])
            game.step(None)
        else:
            game.step(
                ask(observation) if agent == person else policy.predict(observation, agent=agent)
            )


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[2:] not in ([], ["first"], ["second"]):
        sys.exit(__doc__)
    play(*sys.argv[1:])
