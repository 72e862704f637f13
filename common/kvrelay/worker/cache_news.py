"""Tells gateways which prefixes this worker has. No I/O."""

from collections.abc import Sequence

from kvrelay.cache.landmarks import Landmarks
from kvrelay.worker.attempt import Link
from kvrelay_proto.v1 import worker_pb2 as pb


def report_whole(landmarks: Landmarks, link: Link) -> None:
    """`report_changes` must have been called since the last change."""
    link.unreported.clear()
    stored = landmarks.copies.keys()
    link.send(pb.Event(cache=pb.CacheNews(sequence=link.cache_sequence, whole=True, stored=stored)))


def report_changes(landmarks: Landmarks, links: Sequence[Link]) -> None:
    """The gateway of a large fleet gets them only by `flush`: with a keepalive, or when the last
    of its attempts here ends.
    """
    if changed := landmarks.changed:
        landmarks.changed = set()
        for link in links:
            link.unreported ^= changed
            if link.pace.idle_periods <= 1:
                flush(landmarks, link)


def flush(landmarks: Landmarks, link: Link) -> None:
    """`report_changes` must have been called since the last change."""
    if changed := link.unreported:
        link.cache_sequence, link.unreported = link.cache_sequence + 1, set()
        stored = {each for each in changed if each in landmarks.copies}
        news = pb.CacheNews(sequence=link.cache_sequence, stored=stored, removed=changed - stored)
        link.send(pb.Event(cache=news))
