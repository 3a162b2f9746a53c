"""Reading what W&B's service has written down. Its client has no reader."""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# A .wandb file is a LevelDB log: blocks of fragments, which join up to protobuf records.
BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def records(path: Path) -> Iterator[Any]:
    """The whole ones. A kill can cut the file anywhere."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    with path.open("rb") as file:
        pending, at = b"", HEADER
        while block := file.read(BLOCK):
            while at + HEADER <= len(block):
                _, length, kind = struct.unpack_from("<IHB", block, at)
                start, at = at + HEADER, at + HEADER + length
                if at > len(block):
                    return
                pending += block[start:at]
                if kind in (WHOLE, LAST):
                    yield Record.FromString(pending)
                    pending = b""
            at = 0


def rows(path: Path) -> Iterator[dict[str, Any]]:
    for record in records(path):
        if items := record.history.item:
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
