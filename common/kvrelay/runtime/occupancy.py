"""A bound on some resource, which one tenant cannot fill against the others."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Occupancy:
    """At the limit, a tenant with less than its share still gets in, up to twice the limit."""

    def __init__(self, limit: int) -> None:
        self.limit, self.total = limit, 0
        self._held = Counter[str]()
        self._weights: dict[str, float] = {}

    def has_room(
        self, tenant: str, weight: float, amount: int = 1, used: int | None = None
    ) -> bool:
        """`used` stands in for the total, if only some of what tenants hold counts to the limit."""
        used = (self.total if used is None else used) + amount
        if used <= self.limit:
            return True
        share = self.limit * weight / sum((self._weights | {tenant: weight}).values())
        return self._held[tenant] + amount <= max(share, 1) and used <= 2 * self.limit

    @contextmanager
    def holding(self, tenant: str, weight: float, amount: int = 1) -> Iterator[None]:
        self.take(tenant, weight, amount)
        try:
            yield
        finally:
            self.give_back(tenant, amount)

    def take(self, tenant: str, weight: float, amount: int = 1) -> None:
        if amount:
            self.total += amount
            self._held[tenant] += amount
            self._weights[tenant] = weight

    def give_back(self, tenant: str, amount: int = 1) -> None:
        if amount:
            self.total -= amount
            self._held[tenant] -= amount
            if not self._held[tenant]:
                del self._held[tenant], self._weights[tenant]
