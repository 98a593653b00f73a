"""The cache that is used where a caller names none."""

from kernelcache.cache.cache import Cache
from kernelcache.errors import ArgumentError
from kernelcache.settings.settings import environment
from kernelcache.support.job_signals import passed_on
from kernelcache.support.table import Table

# By the text of the settings' variables, and the working directory.
_defaults: Table[tuple[object, ...], Cache] = Table(16)


def check_cache(cache: object) -> None:
    """Raises ArgumentError unless a `cache=` argument is a Cache or None."""
    if cache is not None and not isinstance(cache, Cache):
        raise ArgumentError(f"cache= takes a kernelcache.Cache, such as Cache(folder), not {cache!r:.80}")


def or_default(cache: Cache | None) -> Cache:
    """Returns the cache that is given, or for None, the one that the environment describes right now."""
    check_cache(cache)
    if cache is not None:
        return cache
    variables = environment()
    return _defaults.get(variables) or _defaults.insert(variables, _make_default())


@passed_on
def _make_default() -> Cache:
    """Makes the default cache. A job that only changes its working directory keeps the one that it has."""
    made = Cache()
    earlier = filter(None, map(_defaults.get, _defaults))
    return next((each for each in earlier if (each.settings, each.folder) == (made.settings, made.folder)), made)
