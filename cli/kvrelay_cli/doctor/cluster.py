"""The checks of a running cluster, all made through its gateway."""

import itertools
from collections.abc import Iterator
from typing import Any

from kvrelay_cli.doctor import images, links
from kvrelay_cli.doctor.findings import DoctorSettings, Finding
from kvrelay_cli.doctor.speculation import judge
from kvrelay_cli.http_client import NoAnswerError, ask_gateway
from kvrelay_cli.kinds import describe, kinds_among
from kvrelay_cli.services import REFERENCE_FIX
from kvrelay_cli.status import speed_of
from kvrelay_kernels.backends import REFERENCE

PROBE_SECONDS = 70  # The gateway gives up after 60.
SLOW_QUEUE_SECONDS = 30

_LANE_FIX = (
    "for rdma, give both workers /dev/infiniband and IPC_LOCK; for shm, one host and PID "
    "namespace; and see that UCX_TLS and UCX_NET_DEVICES allow it"
)
_FIXES = {
    "--require-lane": _LANE_FIX,
    "speaks protocol": "upgrade it, one release at a time",
    "refuse to pair": "give every service the same --model and --revision",
    "--cluster-": "give every service the same --cluster-ca and --cluster-name",
    "not both ready": "check again later",
}
_NETWORK_FIX = (
    "let decode reach prefill's --port and its UCX ports (UCX_TCP_PORT_RANGE), name a shared "
    "network in UCX_NET_DEVICES, or give both --transport grpc"
)


def check(settings: DoctorSettings, status: dict[str, Any]) -> Iterator[Finding]:
    workers = status["workers"]
    yield from map(_worker, workers)
    yield from (judge(w) for w in workers if w["role"] == "decode" and w.get("speculation"))
    yield from _kinds(workers)
    yield from images.check(workers)
    yield from filter(None, map(_queue, workers))
    for worker in workers:
        if worker["state"] == "ready" and worker.get("ranks"):
            yield from links.check(settings, worker)
    prefills, decodes = (
        [worker for worker in workers if (worker["role"], worker["state"]) == (role, "ready")]
        for role in ("prefill", "decode")
    )
    if readiness_error := status["not_ready"]:
        fix = _fix_for(
            readiness_error, "start the missing workers, and see the gateway's --workers"
        )
        yield Finding("FAIL", "cluster", f"it is not ready: {readiness_error}", fix)
    elif not prefills:
        yield Finding("skip", "pairs", "no prefill worker is ready, so serving is colocated")
    for prefill, decode in itertools.product(prefills, decodes):
        # The gateway never pairs these.
        if prefill.get("fingerprint") != decode.get("fingerprint"):
            continue
        try:
            yield _pair(settings, {"prefill": prefill["id"], "decode": decode["id"]})
        except NoAnswerError as error:
            text, fix = f"{prefill['id']} to {decode['id']}: {error.reason}", "check again later"
            yield Finding("warn" if error.busy else "FAIL", "pair", text, fix)


def _fix_for(error: str, otherwise: str) -> str:
    return next((fix for sign, fix in _FIXES.items() if sign in error), otherwise)


def _worker(worker: dict[str, Any]) -> Finding:
    text = f"{worker['id']} is {worker['state']}"
    if worker["state"] == "draining":
        return Finding("warn", "worker", text, "`kvrelay uncordon` it, unless it is shutting down")
    if worker["state"] == "switching":
        return Finding("warn", "worker", f"{text} its role", "check again later")
    if worker["state"] != "ready":
        text += f": {worker['connection_error']}" if worker["connection_error"] else ""
        return Finding("FAIL", "worker", text, _fix_for(text, "read its log, and restart it"))
    if worker["kernels"] == REFERENCE:
        return Finding("FAIL", "worker", f"{text}, on the slow reference backend", REFERENCE_FIX)
    return Finding("ok", "worker", f"{text}, on {worker['kernels']} kernels")


def _kinds(workers: list[dict[str, Any]]) -> Iterator[Finding]:
    """Roles may differ in their numerics by design. Within a role, that changes answers."""
    if len(kinds := kinds_among(workers)) <= 1:
        return
    text, examples = "; ".join(describe(kinds)), [kind[0] for kind in kinds]
    roles = [role for kind in kinds for role in {worker["role"] for worker in kind}]
    if any(each["fingerprint"] != examples[0]["fingerprint"] for each in examples):
        fix = "unless a rollout is under way, give all the same --model, --revision and --lora"
        yield Finding("FAIL", "models", f"the workers' models differ: {text}", fix)
    elif len(roles) > len(set(roles)):
        fix = "for equal answers, give a role's workers the same dtypes and kind of device"
        yield Finding("warn", "models", f"the workers' numerics differ: {text}", fix)


def _queue(worker: dict[str, Any]) -> Finding | None:
    name, tokens, speed = worker["id"], worker["queued_tokens"], worker["prompt_tokens_per_second"]
    if speed and (seconds := tokens / speed) > SLOW_QUEUE_SECONDS and _has_a_queue(worker):
        text = f"{name} has {tokens:,} prompt tokens to compute, which takes {seconds:.0f} s"
        return Finding("FAIL", "queue", text, "add prefill workers")
    if worker["waiting"]:
        text = f"{name} has {worker['waiting']} requests waiting"
        return Finding("warn", "queue", text, f"if that lasts, add {worker['role']} workers")
    return None


def _has_a_queue(worker: dict[str, Any]) -> bool:
    """One long prompt is no reason for more workers."""
    return bool(worker["running"] + worker["waiting"] > 1)


def _pair(settings: DoctorSettings, ids: dict[str, str]) -> Finding:
    name = "{prefill} to {decode}".format(**ids)
    for _ in range(2):  # The first probe may include connecting.
        if error := ask_gateway(settings, "/status/probe", ids, PROBE_SECONDS)["error"]:
            return Finding("FAIL", "pair", f"{name}: {error}", _fix_for(error, _NETWORK_FIX))
    pairs = (pair for pair in ask_gateway(settings)["pairs"] if ids.items() <= pair.items())
    if not (pair := next(pairs, None)):
        return Finding("FAIL", "pair", f"{name}: one of them has gone", "check again later")
    text = f"{name}: {speed_of(pair)} over {pair['lane']}"
    if settings.require_lane and pair["lane"] not in settings.require_lane:
        return Finding("FAIL", "pair", f"{text}, which --require-lane refuses", _LANE_FIX)
    return Finding("ok", "pair", text)
