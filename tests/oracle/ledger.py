"""A file to which every process of a mode appends what happened, and the form in which that is compared."""

import json
import os
import re
from collections.abc import Mapping

_PATH = os.path.join(os.environ["ORACLE_FOLDER"], "ledger")
_FILE = os.open(_PATH, os.O_RDWR | os.O_APPEND | os.O_CREAT)
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def plain(value):
    """As JSON data. An exception is its type and arguments, and any other object its `repr`."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, BaseException):
        return f"{type(value).__name__}({', '.join(map(repr, value.args))})"
    if isinstance(value, Mapping):
        return {str(key): plain(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, list | tuple):
        return [plain(each) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(map(plain, value), key=str)
    return repr(value)


def write(kind, *values):
    os.write(_FILE, json.dumps([kind, *plain(values)]).encode() + b"\n")


def note(*values):
    """Records something that a user could see. A program's notes are compared in any order."""
    write("note", *values)


def size():
    return os.fstat(_FILE).st_size


def clear():
    os.ftruncate(_FILE, 0)


def read(kind):
    lines = map(json.loads, os.pread(_FILE, size(), 0).split(b"\n")[:-1])
    return [line[1:] for line in lines if line[0] == kind]


def observation(value):
    """A program's value and notes. A step's id becomes its label, and other ids are numbered."""
    labels = {}
    for task_id, label in read("name"):
        labels.setdefault(task_id, label)

    def labelled(data):
        return _UUID.sub(lambda found: f"<{labels.get(found[0], found[0])}>", json.dumps(data))

    notes = sorted(map(labelled, read("note")), key=lambda text: _UUID.sub("", text))
    text = f'{{"value": {labelled(plain(value))}, "notes": [{", ".join(notes)}]}}'
    numbers = {}
    return json.loads(_UUID.sub(lambda found: f"id{numbers.setdefault(found[0], len(numbers) + 1)}", text))
