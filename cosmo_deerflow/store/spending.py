"""The tokens that callers have spent. Erasing their jobs leaves these."""

from cosmo_deerflow.store.database import Database, query


async def by_day(database: Database, scope: str) -> list[tuple[str, int, int]]:
    """Each caller's label, a day counted from 1970 in UTC, and its tokens, under any login and the token."""
    sums = "SELECT caller, day, sum(tokens) FROM cosmo_spending WHERE scope = $1 AND day > 0 GROUP BY caller, day"
    return [(caller, day, int(tokens)) for caller, day, tokens in await database.read(query(sums, scope))]
