"""Holds tenants to `max_concurrent` and `tokens_per_minute`, over all gateways together.

A gateway counts a new request first, and then sends its tally to one worker, which answers with the
other gateways' sum. That worker takes them one at a time, so of two requests that arrive together,
the second sees the first. The next worker in line gets every tally too, so that it can take over.
"""

import asyncio
import itertools
import sys
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass

from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.routing.placement import by_preference
from kvrelay_gateway.routing.worker import Worker
from kvrelay_gateway.tenants.tenant import Tenant
from kvrelay_proto.v1 import worker_pb2 as pb

WINDOW_SECONDS = 60
ANSWER_SECONDS = 1.0  # If the worker takes longer, its last answer stands in.
SETTLING_PERIODS = 4  # A worker that has just joined may not have heard from every gateway.
# Another gateway's requests count for a moment after they finish, and while they are being refused.
# So one that only they keep out looks again after each of these pauses.
LOOK_AGAIN_SECONDS = 0.05, 0.25


@dataclass(eq=False)
class Ticket:
    """An admitted request. What it has reserved counts until it has used that, or is closed."""

    reserved: int
    used: Callable[[], int] = int
    close: Callable[[], None] = lambda: None
    headers: dict[str, str] | None = None
    charged: int = 0


class _Account:
    """One tenant's use of this gateway."""

    def __init__(self, tenant: str, second: int) -> None:
        self.tenant, self.tickets, self._reserved = tenant, set[Ticket](), 0
        self._tokens, self._second = deque([0] * WINDOW_SECONDS, WINDOW_SECONDS), second
        self.limit = sys.maxsize
        self.others = pb.Tally()
        self.keepers: dict[str, Worker] = {}
        """The workers that have its latest tally, by boot id. The first is the one to ask."""

    def open(self, ticket: Ticket) -> None:
        self.tickets.add(ticket)
        self._reserved += ticket.reserved

    def charge(self, ticket: Ticket) -> None:
        more, ticket.charged = ticket.used() - ticket.charged, ticket.used()
        self._tokens[0] += more
        self._reserved -= (covered := min(more, ticket.reserved))
        ticket.reserved -= covered

    def close(self, ticket: Ticket) -> None:
        self.charge(ticket)
        self.tickets.remove(ticket)
        self._reserved -= ticket.reserved

    def advance(self, second: int) -> None:
        """What answers with no `max_tokens` took beyond the limit counts for another minute."""
        for _ in range(second - self._second):
            self._tokens.appendleft(max(0, min(self._tokens[-1], sum(self._tokens) - self.limit)))
        self._second = second

    def tally(self) -> pb.Tally:
        tally = pb.Tally(tenant=self.tenant, requests=len(self.tickets), tokens=self._tokens)
        tally.tokens[0] += self._reserved
        return tally


class TenantLimits:
    def __init__(
        self, workers: Collection[Worker], clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._workers, self._clock = workers, clock
        self._accounts: dict[str, _Account] = {}
        self._periods_attached: dict[str, int] = {}
        """By boot id, since a worker that restarts has lost every tally."""
        self._still_connecting: set[Worker] | None = None
        """Of the workers that were listed when the gateway started."""

    async def admit(self, tenant: Tenant, asked: int, guessed: int) -> Ticket:
        """Raises a 429 if the tenant is at a limit.

        `asked` are the tokens that the request names, and `guessed` stands in for a `max_tokens`.
        """
        most = tenant.tokens_per_minute
        if not (most or tenant.max_concurrent):
            return Ticket(0)
        if most and asked > most:
            message = f"the prompt and max_tokens come to {asked}, above this key's limit of {most}"
            headers = _headers(tenant, pb.Tally()) | {"x-should-retry": "false"}
            raise _refusal(f"{message} tokens a minute (tokens_per_minute)", headers)
        reserved = min(asked + guessed, most or 0)
        for pause in LOOK_AGAIN_SECONDS:
            with suppress(_BusyElsewhereError):
                return await self._admit(tenant, reserved, may_look_again=True)
            await asyncio.sleep(pause)
        return await self._admit(tenant, reserved, may_look_again=False)

    def tick(self) -> None:
        self._trust_first_workers()
        known, boot_ids = self._periods_attached, (each.info.boot_id for each in self._able())
        self._periods_attached = {id_: known.get(id_, 0) + 1 for id_ in boot_ids}
        for account in list(self._accounts.values()):
            account.advance(int(self._clock()))
            for ticket in account.tickets:
                account.charge(ticket)
            tally = self._report(account)
            if not (tally.requests or any(tally.tokens)):
                del self._accounts[account.tenant]

    async def _admit(self, tenant: Tenant, reserved: int, *, may_look_again: bool) -> Ticket:
        now = int(self._clock())
        account = self._accounts.setdefault(tenant.id, _Account(tenant.id, now))
        account.limit = tenant.tokens_per_minute or sys.maxsize
        account.advance(now)
        account.open(ticket := Ticket(reserved))

        def close() -> None:
            account.close(ticket)
            ticket.used, ticket.close = int, lambda: None  # They refer back to the request.
            self._report(account)

        ticket.close, own = close, account.tally()
        try:
            others = await self._ask_for_others(account, own)
            seconds = itertools.zip_longest(own.tokens, others.tokens, fillvalue=0)
            total = pb.Tally(requests=own.requests + others.requests, tokens=map(sum, seconds))
            if may_look_again and own.requests <= (tenant.max_concurrent or 0) < total.requests:
                raise _BusyElsewhereError
            _check(tenant, total, reserved)
        except BaseException:
            close()
            raise
        ticket.headers = _headers(tenant, total)
        return ticket

    async def _ask_for_others(self, account: _Account, own: pb.Tally) -> pb.Tally:
        """Returns this request's own answer. A later one would count requests that came after."""
        answered, others = asyncio.Event(), account.others

        def on_answer(event: pb.Event | None) -> None:
            nonlocal others
            others = account.others = event.tally if event else account.others
            answered.set()

        if keepers := self._keepers_of(account):
            keepers[0].ask(pb.Command(tally=own), on_answer)
            for keeper in keepers[1:]:
                keeper.send(pb.Command(tally=own))
            with suppress(TimeoutError):
                await asyncio.wait_for(answered.wait(), ANSWER_SECONDS)
        return others

    def _report(self, account: _Account) -> pb.Tally:
        tally = account.tally()
        for keeper in self._keepers_of(account):
            keeper.send(pb.Command(tally=tally))
        return tally

    def _keepers_of(self, account: _Account) -> list[Worker]:
        self._trust_first_workers()
        ranked = {w.info.boot_id: w for w in by_preference(self._able(), account.tenant.encode())}
        settled = [id_ for id_ in ranked if self._periods_attached.get(id_, 0) >= SETTLING_PERIODS]
        earlier = account.keepers
        first = settled or [id_ for id_ in earlier if id_ in ranked]
        account.keepers = {id_: ranked[id_] for id_ in first[:2] + [*ranked][:2]}
        for dropped in {*earlier.values()} - {*account.keepers.values()}:
            dropped.send(pb.Command(tally=pb.Tally(tenant=account.tenant)))
        return [*account.keepers.values()]

    def _trust_first_workers(self) -> None:
        """Those that were up before this gateway need not settle: the others already use them."""
        first = self._workers if self._still_connecting is None else self._still_connecting
        self._periods_attached |= {w.info.boot_id: SETTLING_PERIODS for w in first if w.attached}
        self._still_connecting = {w for w in first if not (w.attached or w.connection_error)}

    def _able(self) -> Iterator[Worker]:
        return (each for each in self._workers if each.attached and each.info.protocol.version >= 2)


class _BusyElsewhereError(Exception):
    pass


def _check(tenant: Tenant, total: pb.Tally, reserved: int) -> None:
    """`total` includes the new request."""
    most_requests, most_tokens = tenant.max_concurrent, tenant.tokens_per_minute
    others = pb.Tally(requests=total.requests - 1, tokens=total.tokens)
    others.tokens[0] -= reserved
    if most_tokens and sum(total.tokens) > most_tokens:
        wait = _seconds_until(others, most_tokens - reserved)
        message = (
            f"this key has used or reserved {sum(others.tokens)} of its {most_tokens} tokens a "
            f"minute (tokens_per_minute), and the request needs {reserved}: try again in {wait}s"
        )
        raise _refusal(message, _headers(tenant, others) | {"Retry-After": str(wait)})
    if most_requests and total.requests > most_requests:
        message = f"this key has its limit of {most_requests} requests open (max_concurrent)"
        raise _refusal(message, _headers(tenant, others))


def _seconds_until(tally: pb.Tally, tokens: int) -> int:
    """Until no more than so many of its tokens are within the last minute."""
    within = sum(total <= tokens for total in itertools.accumulate(tally.tokens))
    return WINDOW_SECONDS - within if within < len(tally.tokens) else 0


def _headers(tenant: Tenant, tally: pb.Tally) -> dict[str, str]:
    """OpenAI's. Those for requests count the ones that are open."""
    kinds = {
        "requests": (tenant.max_concurrent, tally.requests, min(tally.requests, 1)),
        "tokens": (tenant.tokens_per_minute, sum(tally.tokens), _seconds_until(tally, 0)),
    }
    headers = {}
    for kind, (limit, used, reset) in kinds.items():
        if limit:
            headers[f"x-ratelimit-limit-{kind}"] = str(limit)
            headers[f"x-ratelimit-remaining-{kind}"] = str(max(limit - used, 0))
            headers[f"x-ratelimit-reset-{kind}"] = f"{reset}s"
    return headers


def _refusal(message: str, headers: dict[str, str]) -> ApiError:
    return ApiError(Problem.RATE_LIMITED, message, code="rate_limit_exceeded", headers=headers)
