"""Checks each speculating worker's draft acceptance rate."""

from typing import Any

from kvrelay_cli.doctor.findings import Finding

LEAST_TOKENS, LEAST_STREAMS = 200, 8  # With less traffic, acceptance says little.
POSITIONS_SHOWN = 8
PINNED, HOPELESS = 0.995, 0.005  # These round to 1.00 and 0.00.


def judge(worker: dict[str, Any]) -> Finding:
    name, counts = worker["id"], worker.get("acceptance") or {}
    drafted, accepted = counts.get("drafted"), counts.get("accepted")
    if not (drafted and accepted and len(drafted) == len(accepted)):
        text = f"{name}: cannot judge, since its acceptance counters are missing"
        return Finding("warn", "drafts", text, "see that it is up, and of the gateway's version")
    tokens, streams = sum(drafted), counts.get("streams", 0)
    seen = f"{tokens:,} drafted tokens in {streams:,} streams"
    if tokens < LEAST_TOKENS or streams < LEAST_STREAMS:
        text = f"{name}: too little traffic: {seen}, of {LEAST_TOKENS} in {LEAST_STREAMS}"
        return Finding("skip", "drafts", text)
    rates = [hits / count for hits, count in zip(accepted, drafted, strict=True) if count]
    if rates[0] < HOPELESS:
        text = f"{name}: a fault: acceptance is 0.00, over {seen}"
        return Finding("FAIL", "drafts", text, "give --speculate a model that is like --model")
    if sum(accepted) >= PINNED * tokens:
        return Finding(
            "FAIL",
            "drafts",
            f"{name}: a fault: acceptance is 1.00, over {seen}",
            "read some answers: a model on broken weights or KV repeats itself, which every draft "
            "foresees. If they are sound, see that --speculate is not the model itself",
        )
    shown = " ".join(f"{rate:.2f}" for rate in rates[:POSITIONS_SHOWN])
    text = f"{name}: healthy: {shown} accepted by position, over {seen}"
    return Finding("ok", "drafts", text)
