"""A caller, as its key identifies it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay_gateway.errors import ApiError, Problem


@dataclass(frozen=True)
class Tenant:
    name: str
    """For metrics, logs and traces."""
    id: str = field(default="", repr=False)
    """It salts the tenant's cache. All have the same length, unless the gateway has no keys."""
    weight: float = 1
    tokens_per_minute: int | None = None
    max_concurrent: int | None = None
    admin: bool = False
    may_use: Callable[[str], object] = bool
    """Is given the name of an adapter."""

    def require_admin(self, action: str) -> None:
        if not self.admin:
            message = f"{action} needs the key of a tenant that has admin: true"
            raise ApiError(Problem.FORBIDDEN, message, code="insufficient_permissions")


ANONYMOUS = Tenant("anonymous", admin=True)
"""Every caller of a gateway that has no keys."""
