"""Digests by which two services check that they have the same model."""

import hashlib

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay_proto.v1.kv_pb2 import Fingerprint
from kvrelay_proto.v1.worker_pb2 import WorkerInfo


def fingerprint_of(checkpoint: Checkpoint) -> Fingerprint:
    """Leaves out the weights' digest, since only a worker reads the weights."""
    return Fingerprint(config=checkpoint.config_digest(), tokenizer=checkpoint.tokenizer_digest())


def system_fingerprint(
    prefill: WorkerInfo, decode: WorkerInfo, adapter: bytes = b"", encoder: str = ""
) -> str:
    """Hashes all that decides the output, other than the request. The two may be one worker.

    `encoder` is the numerics id of the tower that encodes the request's media, if it has any.
    """
    model = decode.fingerprint
    parts = model.weights, model.config, model.tokenizer, prefill.numerics_id, decode.numerics_id
    unlike_encoder = "" if encoder == prefill.vision.numerics_id else encoder
    optional = filter(None, [model.tower, adapter.hex(), unlike_encoder])
    return "fp_" + hashlib.sha256("\n".join([*parts, *optional]).encode()).hexdigest()[:12]


def differences(ours: Fingerprint, theirs: Fingerprint) -> str:
    """Names the parts that differ, or is empty. A part that `ours` leaves out is not compared."""
    return " and ".join(
        f"{part.name} ({digest[:12]} against {getattr(theirs, part.name)[:12]})"
        for part, digest in ours.ListFields()
        if digest != getattr(theirs, part.name)
    )
