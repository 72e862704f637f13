from kvrelay_proto.v1.kv_pb2 import Fingerprint


def differences(ours: Fingerprint, theirs: Fingerprint) -> str:
    """Names the parts that differ, or is empty. A part that `ours` leaves out is not compared."""
    return " and ".join(
        f"{part.name} ({digest[:12]} against {getattr(theirs, part.name)[:12]})"
        for part, digest in ours.ListFields()
        if digest != getattr(theirs, part.name)
    )
