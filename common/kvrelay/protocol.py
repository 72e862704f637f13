"""The version of what services say to each other. docs/contributing.md says when it rises."""

from kvrelay_proto.v1.kv_pb2 import Protocol

OURS = Protocol(version=2, oldest=1)


def conflict(theirs: Protocol, they: str, we: str) -> str:
    """Says which side to upgrade, or is empty."""
    for old, older, new, newer in ((theirs, they, OURS, we), (OURS, we, theirs, they)):
        if old.version < new.oldest:
            return (
                f"{older} speaks protocol {old.version}, but {newer} needs {new.oldest} or newer: "
                f"upgrade {older}"
            )
    return ""
