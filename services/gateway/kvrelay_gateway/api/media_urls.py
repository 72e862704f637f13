"""Fetches the images and videos that a request gives as URLs, from the operator's hosts alone."""

import asyncio
import reprlib
from collections.abc import Callable, Mapping, Sequence
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from yarl import URL

from kvrelay.media.limits import MAX_FILE_BYTES
from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.inputs.content import SEND_BYTES, Attachment

SECONDS = 30  # For all of a request's URLs.
MOST_REDIRECTS = 4
AT_ONCE = 4  # For each request.
_KEPT_IN_URLS = "%/?:@!$&'()*+,;=[]"


class MediaUrls:
    def __init__(self, allowed: Sequence[str]) -> None:
        self._allowed = list(map(_read_host, filter(None, map(str.strip, allowed))))

    async def fetch(
        self, attachments: Mapping[Attachment, str], count: Callable[[int], None]
    ) -> None:
        """Replaces each URL with its file. `count` is told of new bytes, and may raise."""
        wanted = [
            (each, index, self._checked(source, field), field)
            for each, field in attachments.items()
            for index, source in enumerate(each.sources)
            if isinstance(source, str)
        ]
        deadline, waiting = asyncio.get_running_loop().time() + SECONDS, iter(wanted)

        async def fetch_some(session: aiohttp.ClientSession) -> None:
            for each, index, url, field in waiting:
                try:
                    async with asyncio.timeout_at(deadline):
                        each.sources[index] = await self._get(session, url, field, count)
                except TimeoutError:
                    raise invalid(
                        field, f"was not fetched within the limit of {SECONDS} s"
                    ) from None
                except (aiohttp.ClientError, ValueError) as error:
                    raise invalid(field, f"could not be fetched ({type(error).__name__})") from None

        headers = {"Accept-Encoding": "identity", "User-Agent": "kvrelay"}
        no_cookies = aiohttp.DummyCookieJar()
        try:
            async with (
                aiohttp.ClientSession(
                    headers=headers, auto_decompress=False, cookie_jar=no_cookies
                ) as session,
                asyncio.TaskGroup() as tasks,
            ):
                for _ in range(AT_ONCE):
                    tasks.create_task(fetch_some(session))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _get(
        self, session: aiohttp.ClientSession, url: URL, field: str, count: Callable[[int], None]
    ) -> bytes:
        for _ in range(MOST_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in range(300, 400) and (
                    target := response.headers.get("Location")
                ):
                    url = self._checked(urljoin(str(url), target), field, "redirects to")
                    continue
                if response.status != 200:
                    raise invalid(
                        field, f"could not be fetched: its host answered {response.status}"
                    )
                data = bytearray()
                async for piece in response.content.iter_any():
                    size = max(len(data) + len(piece), response.content_length or 0)
                    at_most(
                        field,
                        size,
                        MAX_FILE_BYTES,
                        "of one file",
                        of="has a size in bytes of at least",
                    )
                    count(len(piece))
                    data += piece
                return bytes(data)
        raise invalid(field, f"has more redirects than the limit of {MOST_REDIRECTS}")

    def _checked(self, given: str, field: str, verb: str = "names") -> URL:
        """The URL is parsed once, so the host that is checked is the one that is called."""
        try:
            url = _as_written(given)
        except ValueError:
            raise invalid(field, f"is not a valid URL: {SEND_BYTES}") from None
        host, port = url.raw_host or "", None if url.is_default_port() else url.port
        listed = any(
            own_port in (port, url.port)
            and (host.endswith(own[1:]) if own.startswith("*.") else host == own)
            for own, own_port in self._allowed
        )
        if not (listed and url.scheme in ("http", "https")):
            named = reprlib.repr(f"{host}:{port}" if port else host or url.scheme)
            raise invalid(
                field, f"{verb} {named}, which is not in --allowed-media-domains: {SEND_BYTES}"
            )
        return url


def _as_written(given: str) -> URL:
    """yarl would undo needless escapes in the path and the query, and so break a signed URL."""
    url, written = URL(given), urlsplit(given)
    path, query = (quote(each, _KEPT_IN_URLS) for each in (written.path, written.query))
    return URL.build(
        scheme=url.scheme, authority=url.raw_authority, path=path, query_string=query, encoded=True
    )


def _read_host(entry: str) -> tuple[str, int | None]:
    """With no port, it stands for the default ones of HTTP and HTTPS."""
    bare = entry.removeprefix("*.")
    try:
        url = URL(f"//{bare}")
        if url.raw_host and not set(bare) & set("/*@?# "):
            return entry.removesuffix(bare) + url.raw_host, url.explicit_port
    except ValueError:
        pass
    raise StartupError(f"--allowed-media-domains has {entry!r}, not host, host:port or *.domain")
