"""Checks each link between the ranks of a worker, and names those that are slow."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from kvrelay_cli.doctor.findings import DoctorSettings, Finding
from kvrelay_cli.http_client import NoAnswerError, ask_gateway

MEASURE_SECONDS = 70  # The gateway gives up after 60.
# Below this speed, or above this round trip, a link is too slow for any model's steps.
LEAST_BYTES_PER_SECOND, MOST_ROUND_TRIP_SECONDS = 0.5e9 / 8, 0.005
SLOWER_THAN_ITS_PEERS = 4
_FIX = (
    "check that host's cable, port speed and load, and name the fast interface in "
    "NCCL_SOCKET_IFNAME and NCCL_IB_HCA, or GLOO_SOCKET_IFNAME on CPUs"
)


def check(settings: DoctorSettings, worker: dict[str, Any]) -> Iterator[Finding]:
    try:
        answer = ask_gateway(settings, "/status/links", {"worker": worker["id"]}, MEASURE_SECONDS)
    except NoAnswerError as error:
        text = f"{worker['id']}: {error.reason}"
        yield Finding("warn" if error.busy else "FAIL", "links", text, "check again later")
    else:
        yield from judge(worker, answer["links"])


def judge(worker: dict[str, Any], links: Sequence[dict[str, Any]]) -> Iterator[Finding]:
    """A link's peers are those that likewise stay on one host, or likewise cross to another."""
    ranks = worker["ranks"]

    def crosses(link: dict[str, Any]) -> bool:
        return bool(ranks[link["first"]]["node"] != ranks[link["second"]]["node"])

    def described(link: dict[str, Any]) -> str:
        ends = (f"rank {n} on {ranks[n]['host']}" for n in (link["first"], link["second"]))
        gbits, ms = 8e-9 * link["bytes_per_second"], 1000 * link["round_trip_seconds"]
        return f"{' to '.join(ends)}, at {gbits:.3g} Gbit/s with a round trip of {ms:.2f} ms"

    def is_slow(link: dict[str, Any]) -> bool:
        peers = [each["bytes_per_second"] for each in links if crosses(each) == crosses(link)]
        least = max(statistics.median_high(peers) / SLOWER_THAN_ITS_PEERS, LEAST_BYTES_PER_SECOND)
        return bool(
            link["bytes_per_second"] < least or link["round_trip_seconds"] > MOST_ROUND_TRIP_SECONDS
        )

    for link in (slow := list(filter(is_slow, links))):
        yield Finding("warn", "links", f"{worker['id']} has a slow link: {described(link)}", _FIX)
    if links and not slow:
        slowest = described(min(links, key=lambda link: link["bytes_per_second"]))
        yield Finding("ok", "links", f"{worker['id']}: the slowest of {len(links)} is {slowest}")
