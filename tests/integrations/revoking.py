"""Puts a wrong build in a node's store, and takes it back."""

import json
import subprocess

_POISON = """
import dataclasses, json, sys, kernelcache as kc
entry_id, part, right, wrong = sys.argv[1:]
with kc.Cache() as cache:
    (key,) = [each for each in cache.keys_with(part) if each.id == entry_id]
    entry = cache.get(key)
    assert bytes.fromhex(right) in entry.binary
    binary = entry.binary.replace(bytes.fromhex(right), bytes.fromhex(wrong))
    cache.insert(dataclasses.replace(entry, binary=binary), replace=True)
"""


def ids_of(node, name="*", role="kernel"):
    """Lists the ids of the entries in a node's store whose names match."""
    rows = json.loads(node.kernelcache("ls", "--json", "--name", name))
    return [row["id"] for row in rows if row["role"] == role]


def poison(node, name, part, right, wrong):
    """Replaces some bytes in a stored build. `part` is the name of any part of its key."""
    (entry_id,) = ids_of(node, name)
    subprocess.run(
        [node.python, "-c", _POISON, entry_id, part, right.hex(), wrong.hex()], env=node.environment, check=True
    )


def revoke(node, name="*", role="kernel"):
    node.kernelcache("revoke", *ids_of(node, name, role), "--reason", "it is wrong")


def missed(report):
    """Lists the names of what a run compiled."""
    assert not report["errors"], report
    return sorted(each["name"] for each in report["events"] if each["outcome"] == "miss")
