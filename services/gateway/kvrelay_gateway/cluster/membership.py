"""Follows the addresses that the configured worker names stand for."""

import asyncio
import logging
import socket
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kvrelay.runtime.network import join_address

log = logging.getLogger(__name__)

RESOLVE_SECONDS = 2.0


async def follow_members(
    names: Sequence[tuple[str, int]],
    on_members: Callable[[list[str]], None],
    is_up: Callable[[str], bool],
) -> None:
    """A lookup that fails keeps that name's last addresses, and a slow one delays no other.

    A name that no longer exists, as when its pool is scaled to zero, keeps only those that are up.
    """
    found: dict[tuple[str, int], list[str]] = {name: [] for name in names}
    loop, threads = asyncio.get_running_loop(), ThreadPoolExecutor(len(names), "dns")

    async def follow(host: str, port: int) -> None:
        failing = False
        while True:
            try:
                addresses = await loop.run_in_executor(threads, _resolve, host, port)
            except (OSError, UnicodeError) as error:
                is_gone = getattr(error, "errno", None) in (socket.EAI_NONAME, socket.EAI_NODATA)
                addresses = [each for each in found[host, port] if is_up(each) or not is_gone]
                if not failing:
                    log.warning("cannot resolve the worker name %s: %s", host, error)
                failing = True
            else:
                failing = False
            if addresses != found[host, port]:
                found[host, port] = addresses
                on_members([address for each in found.values() for address in each])
            if addresses == [join_address(host, port)]:  # It is an address, and so cannot change.
                return
            await asyncio.sleep(RESOLVE_SECONDS)

    await asyncio.gather(*(follow(*name) for name in names))


def _resolve(host: str, port: int) -> list[str]:
    """IPv4 addresses if there are any, so that a dual-stack worker is not counted twice."""
    entries = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    chosen = [entry for entry in entries if entry[0] == socket.AF_INET] or entries
    return sorted({join_address(str(entry[4][0]), port) for entry in chosen})
