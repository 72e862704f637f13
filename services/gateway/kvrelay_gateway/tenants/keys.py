"""The API keys that callers must show."""

import hashlib
import hmac
import re

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text
from kvrelay.runtime.network import refuse_if_exposed
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.settings import GatewaySettings

# Headings and spreadsheet leftovers, which would be easy to guess if accepted as keys.
_NOT_A_KEY = re.compile(r"(api[-_]?)?(key|token)s?|sep=|```.*|#.*|\d(\.\d+)?E\+\d+", re.IGNORECASE)


class ApiKeys:
    """With no keys configured, every caller is accepted."""

    def __init__(self, settings: GatewaySettings) -> None:
        self._digests = list(map(_digest, read_keys(settings)))

    def __bool__(self) -> bool:
        return bool(self._digests)

    def check(self, authorization: str) -> str:
        """Returns the caller's tenant, which is empty if there are no keys.

        Digests have one length and all are compared, so the time says nothing of any key.
        """
        scheme, _, key = authorization.strip().partition(" ")
        shown = _digest(key.strip() if scheme.lower() == "bearer" else "")
        if self and not sum(hmac.compare_digest(shown, digest) for digest in self._digests):
            fault = "is not valid" if authorization else "is missing"
            message = f"the API key {fault}: send the header Authorization: Bearer KEY"
            raise ApiError(Problem.UNAUTHENTICATED, message, code="invalid_api_key")
        return hmac.digest(shown, b"tenant", "sha256").hex() if self else ""


def check_exposure(settings: GatewaySettings) -> None:
    """Refuses a gateway that anyone on the network could call."""
    if not read_keys(settings):
        danger = "the gateway has no API key, so anyone could call it"
        fix = "set KVRELAY_API_KEY or --api-key-file"
        refuse_if_exposed(settings.host, settings.trusted_network, danger, fix)


def read_keys(settings: GatewaySettings) -> list[str]:
    keys = []
    if settings.api_key is not None:
        keys += _keys_in(settings.api_key, "--api-key")
    if (path := settings.api_key_file) is not None:
        text = read_text(path, "--api-key-file")
        keys += _keys_in(text, f"--api-key-file {path}", from_file=True)
    return keys


def _keys_in(text: str, source: str, *, from_file: bool = False) -> list[str]:
    """No message shows any part of a key."""
    keys = []
    for number, line in enumerate(text.splitlines(), 1):
        entries = [] if line.lstrip().startswith("#") else line.split(",")
        for key in filter(None, (entry.strip() for entry in entries)):
            if not all("!" <= character <= "~" and character not in "\"';" for character in key):
                raise StartupError(
                    f"{source} has a key on line {number} with a space, quote, semicolon or "
                    "non-ASCII character: give bare keys, one to a line or with commas between"
                )
            if from_file and _NOT_A_KEY.fullmatch(key):
                raise StartupError(
                    f"{source} has a heading, a remark or a spreadsheet's own text on line "
                    f"{number}: leave only the keys, since every entry is taken for one"
                )
            keys.append(key)
    if not keys:
        raise StartupError(f"{source} holds no key")
    return keys


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
