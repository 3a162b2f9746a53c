"""Writes the calculator config's files beside itself: word problems with large numbers.

calculator_format.jsonl holds no word problem, only orders to call a tool. Half name the tool, and
the rest get each in turn. So it shows how to call one, and not which a problem needs.
"""

import json
import random
from pathlib import Path

from ppo_lightning.language.arithmetic import add, multiply, subtract

WORDINGS = {
    "I have {a} {things} and get {b} more. How many now?": add,
    "Ann has {a} {things} and Bo has {b}. How many together?": add,
    "I have {a} {things} and lose {b}. How many are left?": subtract,
    "Ann has {a} {things} and sells {b}. How many remain?": subtract,
    "There are {a} boxes of {b} {things}. How many in all?": multiply,
    "Each of {a} shops has {b} {things}. How many is that?": multiply,
}
ORDERS = [
    "I have {a} {things} and {b} {things}. Use {tool}.",
    "Please {tool} these: {a} {things} and {b}.",
    "Ann says {a} and Bo says {b}. What does {tool} give?",
    "Each pile has {a} or {b} {things}. Call {tool}.",
    "Ann has {a} {things} and Bo {b}. How about some tool?",
    "There are {a} {things} or {b}. How many do you get?",
    "Take {a} and {b} {things}. What now?",
    "I have {a} {things}, or else {b}. How many, by any tool?",
]
THINGS = ["pens", "eggs", "cups", "books", "coins", "hats"]
TOOLS = [add, subtract, multiply]


def problem(index: int, a: int, b: int, things: str) -> dict:
    wording, tool = list(WORDINGS.items())[index % len(WORDINGS)]
    return {"prompt": wording.format(a=a, b=b, things=things), "answer": tool(a, b)}


def order(index: int, a: int, b: int, things: str) -> dict:
    wording, tool = ORDERS[index % len(ORDERS)], TOOLS[index % len(TOOLS)]
    call = {"type": "function", "function": {"name": tool.__name__, "arguments": {"a": a, "b": b}}}
    messages = [
        {"role": "user", "content": wording.format(a=a, b=b, things=things, tool=tool.__name__)},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "name": tool.__name__, "content": str(tool(a, b))},
        {"role": "assistant", "content": str(tool(a, b))},
    ]
    return {"messages": messages}


FILES = {
    "calculator.jsonl": (problem, 300),
    "calculator_held_out.jsonl": (problem, 96),
    "calculator_format.jsonl": (order, 90),
}


def main(folder: Path) -> None:
    dice = random.Random(0)
    firsts = dice.sample(range(500, 1000), 500)  # so no problem is in two files
    for name, (make_row, count) in FILES.items():
        with (folder / name).open("w", encoding="utf-8", newline="\n") as file:
            for index in range(count):
                row = make_row(index, firsts.pop(), dice.randrange(100, 500), dice.choice(THINGS))
                print(json.dumps(row), file=file)


if __name__ == "__main__":
    main(Path(__file__).parent)
