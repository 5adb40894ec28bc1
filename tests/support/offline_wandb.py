"""Keeps W&B offline, and reads back what it was given. Its client has no reader for the file that it then writes."""

import json

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4


def environment(folder):
    return {"WANDB_MODE": "offline", **dict.fromkeys(("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR"), str(folder))}


def records(content):
    """The file is a LevelDB log: a record that crosses a block's end is in pieces, each with its length and kind."""
    at, record = HEADER, b""
    while at < len(content):
        if (left := BLOCK - at % BLOCK) < HEADER:
            at += left
            continue
        end = at + HEADER + int.from_bytes(content[at + 4 : at + 6], "little")
        record += content[at + HEADER : end]
        if content[at + 6] in (WHOLE, LAST):
            yield record
            record = b""
        at = end


def curves(folder, step="step"):
    """Returns the points of each metric, against the value that was logged with it under the name `step`."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    points = {}
    for record in records(file.read_bytes()):
        items = Record.FromString(record).history.item
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}
        for name in (name for name in row if "/" in name):
            points.setdefault(name, []).append((row[step], row[name]))
    return points
