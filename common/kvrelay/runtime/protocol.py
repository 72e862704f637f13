"""The version of the protocol between services. docs/contributing.md says when to raise it."""

from kvrelay_proto.v1.kv_pb2 import Protocol

OURS = Protocol(version=2, oldest=1)


def conflict(theirs: Protocol, they: str, we: str) -> str:
    """Returns an error that says which side to upgrade, or "" if the two are compatible."""
    for old, older, new, newer in ((theirs, they, OURS, we), (OURS, we, theirs, they)):
        if old.version < new.oldest:
            return (
                f"{older} speaks protocol {old.version}, but {newer} needs {new.oldest} or newer: "
                f"upgrade {older}"
            )
    return ""
