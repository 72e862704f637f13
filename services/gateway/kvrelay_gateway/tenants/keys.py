"""The API keys that callers must show, and the tenant of each."""

import hashlib
import hmac
import re

from kvrelay.runtime.credentials import listed_keys
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text
from kvrelay.runtime.network import refuse_if_exposed
from kvrelay.runtime.reloading import Reloaded
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.tenant import ANONYMOUS, Tenant
from kvrelay_gateway.tenants.tenants_file import matching, read_tenants

# Headings and spreadsheet leftovers, which would be easy to guess if accepted as keys.
_NOT_A_KEY = re.compile(r"(api[-_]?)?(key|token)s?|sep=|```.*|#.*|\d(\.\d+)?E\+\d+", re.IGNORECASE)
_NOT_IN_A_KEY = "a space, quote, semicolon or non-ASCII character"
# A placeholder that nothing has filled in, or a whole line of a .env file.
_VARIABLE = re.compile(r"\$[{(].*[})]|[A-Z_]*KEYS?=.+")
_NOT_A_VARIABLE = "is a variable, which is not expanded: write the key itself"


class ApiKeys:
    """With no keys configured, every caller is accepted."""

    def __init__(self, settings: GatewaySettings) -> None:
        def read() -> dict[bytes, Tenant]:
            return {_digest(key): tenant for key, tenant in read_callers(settings).items()}

        self.files = Reloaded([settings.api_key_file, settings.tenants_file], read)

    def __bool__(self) -> bool:
        return bool(self.files.value)

    def check(self, authorization: str) -> Tenant:
        """Only digests are compared, so the time says nothing of any key."""
        scheme, _, key = authorization.strip().partition(" ")
        tenant = self.files.value.get(_digest(key.strip() if scheme.lower() == "bearer" else ""))
        if self and not tenant:
            fault = "is not valid" if authorization else "is missing"
            message = f"the API key {fault}: send the header Authorization: Bearer KEY"
            raise ApiError(Problem.UNAUTHENTICATED, message, code="invalid_api_key")
        return tenant or ANONYMOUS


def check_exposure(settings: GatewaySettings) -> None:
    """Refuses a gateway that anyone on the network could call."""
    if not (settings.tenants_file or read_keys(settings)):
        danger = "the gateway has no API key, so anyone could call it"
        fix = "set KVRELAY_API_KEY or --api-key-file"
        refuse_if_exposed(settings.host, settings.trusted_network, danger, fix)


def read_callers(settings: GatewaySettings) -> dict[str, Tenant]:
    """Each key's tenant, with those of admins first. A plain key is a tenant of its own."""
    path = settings.tenants_file
    entries = read_tenants(path) if path is not None else []
    # Once any tenant has a list, a forgotten one must not open the others' adapters.
    by_default = matching([] if any(each.adapters is not None for each in entries) else ["*"])
    callers: dict[str, Tenant] = {}
    for entry in entries:
        unlisted = bool if entry.admin else by_default
        tenant = Tenant(
            id=hashlib.sha256(f"tenant {entry.name}".encode()).hexdigest(),
            may_use=unlisted if entry.adapters is None else matching(entry.adapters),
            **entry.model_dump(exclude={"keys", "adapters"}),
        )
        for key in entry.keys:
            where = f"in --tenants-file {path}, {entry.name!r} has a key"
            if not _is_bare(key):
                raise StartupError(f"{where} that is empty, or has {_NOT_IN_A_KEY}")
            if _VARIABLE.fullmatch(key):
                raise StartupError(f"{where} that {_NOT_A_VARIABLE}")
            if (owner := callers.setdefault(key, tenant)) is not tenant:
                raise StartupError(f"{where} that {owner.name!r} has too")
    for number, key in enumerate(read_keys(settings), 1):
        id_ = hmac.digest(_digest(key), b"tenant", "sha256").hex()
        callers.setdefault(key, Tenant(f"key-{number}", id_, admin=not entries, may_use=by_default))
    if entries and not callers:
        raise StartupError(f"--tenants-file {path} holds no key")
    return dict(sorted(callers.items(), key=lambda each: not each[1].admin))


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
    for number, key in listed_keys(text):
        if not _is_bare(key):
            raise StartupError(
                f"{source} has a key on line {number} with {_NOT_IN_A_KEY}: "
                "give bare keys, one to a line or with commas between"
            )
        if _VARIABLE.fullmatch(key):
            raise StartupError(f"{source} has a key on line {number} that {_NOT_A_VARIABLE}")
        if from_file and _NOT_A_KEY.fullmatch(key):
            raise StartupError(
                f"{source} has a heading, a remark or a spreadsheet's own text on line "
                f"{number}: leave only the keys, since every entry is taken for one"
            )
        keys.append(key)
    if not keys:
        raise StartupError(f"{source} holds no key")
    return keys


def _is_bare(key: str) -> bool:
    return bool(key) and all("!" <= each <= "~" and each not in "\"';" for each in key)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="backslashreplace")).digest()
