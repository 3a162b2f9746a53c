import csv
import io
import itertools
import json
import re
import runpy
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import IterableDataset

from ppo_lightning.errors import SettingError
from ppo_lightning.language import prompts
from ppo_lightning.language.prompts import load_prompts, read_prompts
from ppo_lightning.storage.config_files import SHIPPED

LINES = st.text(st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff"))


@given(
    st.lists(LINES.map(str.strip).filter(bool), min_size=1),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(",;\t"),
)
def test_every_format_gives_the_prompts_that_were_written(texts, newline, separator):
    table = io.StringIO()
    writer = csv.writer(table, lineterminator="\n", delimiter=separator)
    writer.writerows([("id", "Prompt"), *enumerate(texts)])
    files = {
        "p.txt": "\n\n".join(texts),
        "p.jsonl": "".join(json.dumps({"prompt": t}, ensure_ascii=False) + "\n" for t in texts),
        "p.CSV": table.getvalue(),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8-sig", newline=newline)
            assert [prompt.text for prompt in read_prompts(f"{folder}/{name}")] == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b" \n", "holds no prompt"),
        ("p.txt", b"fine\ncaf\xe9", "line 2: this is not UTF-8"),
        ("p.txt", "fine".encode("utf-16"), "save it as UTF-8"),
        ("p.jsonl", b'"fine"\n{"prompt": ', "line 2: not JSON"),
        ("p.jsonl", b'\n{"prompt": " "}', "line 2: the prompt is empty"),
        ("p.jsonl", b'{"text": "a"}', r"line 1 has no 'prompt'; it has \['text'\]"),
        ("p.jsonl", b'{"messages": [{"role": "user"}]}', "line 1: a prompt is text, or"),
        pytest.param("p.jsonl", b"[" * 100_000, "line 1: not JSON", id="nested"),
        ("p.csv", b"question;answer\na;b", "line 1: the header needs"),
        ("p.csv", b'prompt\n"two\nlines"\nwell, then', "line 4: 2 cells under 1 columns"),
        ("p.csv", b'prompt\nfine\n"never closed\nmore', "line 3"),
        ("p.csv", b"prompt,answer\na,1\nTotal,1\n", "line 3: 'Total' looks like a spreadsheet's"),
        ("p.csv", b"prompt,answer,answer\na,1,2", "line 1: two columns are named 'answer'"),
        ("p.csv", b"prompt\n\"[{'role': 'user'}]\"", "line 2: the model would read"),
        ("p.txt", b'{"prompt": "a"}', "line 1: the model would read"),
        ("p.jsonl", b'{"prompt": "a", "n": 1, "n": 2}', "line 1: 'n' is given twice"),
        ("p.json", b"[]", "must end in"),
    ],
)
def test_a_bad_file_gets_a_message_that_names_the_cause(name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(SettingError, match=message):
        read_prompts(name)


def test_joined_files_and_a_whole_document_in_a_cell_are_read():
    Path("p.csv").write_text(f"prompt\nTotal\n\ufeffprompt\n{'a' * 200_000}", encoding="utf-8-sig")
    assert [prompt.text for prompt in read_prompts("p.csv")] == ["Total", "a" * 200_000]


def test_a_file_past_the_limit_is_refused_unread():
    with Path("big.txt").open("wb") as file:
        file.truncate(prompts.MAX_BYTES + 1)
    with pytest.raises(SettingError, match="larger than"):
        read_prompts("big.txt")


def test_the_shipped_held_out_prompts_are_held_out():
    train, held_out = (
        {prompt.text for prompt in read_prompts(f"prompts/{name}.txt")}
        for name in ("openings", "openings_held_out")
    )
    assert (len(train), len(held_out), train & held_out) == (128, 64, set())


def test_the_script_makes_the_shipped_sums_and_holds_out_both_orders(tmp_path):
    runpy.run_path(str(SHIPPED / "prompts/make_sums.py"))["main"](tmp_path)
    pairs = []
    for name in ("sums.csv", "sums_held_out.csv"):
        assert Path(name).read_text() == (SHIPPED / "prompts" / name).read_text()
        found = {tuple(map(int, re.findall(r"\d+", p.text))): p for p in read_prompts(name)}
        assert all(int(p.columns["answer"]) == sum(pair) for pair, p in found.items())
        pairs.append(set(found))
    assert len(pairs[0] | pairs[1]) == 29**2
    assert not pairs[0] & (pairs[1] | {pair[::-1] for pair in pairs[1]})


class Table:
    """As a ``datasets`` table is: no ``Sequence``, with a dict for each row."""

    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return self.rows[row]


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


@pytest.mark.parametrize("kind", [list, tuple, Table, Stream, iter])
@pytest.mark.parametrize("conversation", [list, np.array])
def test_prompts_come_from_a_list_a_table_or_a_stream_with_their_columns(kind, conversation):
    said = conversation([{"role": "user", "content": "three"}])
    found = load_prompts(kind(["one", {"prompt": "two", "answer": 2}, {"messages": said}]))
    assert [(p.text, p.columns) for p in found] == [
        ("one", {}),
        ("two", {"answer": 2}),
        ("three", {}),
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "holds no prompt"),
        (["fine", 3], r"prompts\[1\]: a prompt is text"),
        ([{"question": "?"}], r"prompts\[0\] has no 'prompt'; it has \['question'\]"),
        ({"train": ["a"], "test": ["b"]}, r"keys \['train', 'test'\]; give one split"),
        ({"a", "b"}, "give a file's path, a list or a table"),
        (itertools.repeat("a"), r"goes on past 5 prompts.* \.take\(n\)"),
        (
            [[{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]],
            "ends with the assistant's turn.* drop that message.*prefix",
        ),
    ],
)
def test_what_is_no_list_of_prompts_is_refused(source, message, monkeypatch):
    monkeypatch.setattr(prompts, "MAX_STREAMED", 5)
    with pytest.raises(SettingError, match=message):
        load_prompts(source)
