"""The HTTP client of the commands that send many requests at once."""

import aiohttp

from kvrelay_cli.http_client import trusting

KEY_REFUSED = (401, 403)


def http_session(
    key: str, tls_ca: str | None, connect_seconds: float | None = None
) -> aiohttp.ClientSession:
    """It sends JSON, takes no compressed answers, and uses no proxy from the environment."""
    headers = {"Content-Type": "application/json", "Accept-Encoding": "identity"}
    if key:
        headers["Authorization"] = f"Bearer {key}"
    tls = trusting(tls_ca, "--tls-ca") if tls_ca else True
    # Connections are not reused, since the server may close one just as a request is sent.
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, ssl=tls),
        headers=headers,
        timeout=aiohttp.ClientTimeout(connect=connect_seconds),
        trust_env=False,
    )
