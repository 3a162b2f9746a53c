"""Reading what an offline W&B run has logged."""

import struct
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, 7


def records(path):
    """The client has no reader; a .wandb file is a LevelDB log of protobuf records."""
    data, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(data):
        if BLOCK - at % BLOCK < HEADER:
            at += BLOCK - at % BLOCK
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + HEADER : at + HEADER + length], at + HEADER + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def logged_records(run):
    paths = sorted(Path(run, "wandb").glob("offline-*/*.wandb"))
    return [record for path in paths for record in records(path)]
