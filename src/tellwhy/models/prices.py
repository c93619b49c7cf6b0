"""What a reply cost, by the price list that genai-prices ships. Unknown is None, never zero."""

from contextlib import suppress
from functools import lru_cache
from typing import Any

from tellwhy.events.model_protocol import Usage
from tellwhy.text.json_text import Json


def usage_fields(usage: Any) -> Json:
    """Return a reply's counts. Those of an odd shape are unknown, and no reason to pay again."""
    return usage if isinstance(usage, dict) else {}


def token_count(usage: Any, *path: str) -> int | None:
    value = usage
    for key in path:
        value = usage_fields(value).get(key)
    return value if type(value) is int and 0 <= value < 10**15 else None


def price_usage(model: str, url: str, provider: str | None, **counts: int | None) -> Usage:
    """Price a reply. The server's address names the provider; behind a proxy, `provider` does."""
    given, written = counts["input_tokens"], counts["output_tokens"]
    if provider is None or given is None or written is None:
        return Usage(given, written)
    import genai_prices

    usage = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
    for lookup in _price_lookups(model, url, provider):
        with suppress(ValueError):
            price = genai_prices.calc_price(usage, model, **lookup)
            return Usage(given, written, float(price.total_price), price.model.context_window)
    return Usage(given, written)


@lru_cache(maxsize=256)
def context_window(model: str) -> int | None:
    import genai_prices

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model).model.context_window
    except (LookupError, ValueError):
        return None


@lru_cache(maxsize=256)
def _price_lookups(model: str, url: str, provider: str) -> list[dict[str, Any]]:
    """Return the look-ups that find the model in the list. One that fails takes a millisecond."""
    import genai_prices

    lookups: list[dict[str, Any]] = [{"provider_api_url": url}, {"provider_id": provider}]
    known = []
    for lookup in lookups:
        with suppress(LookupError, ValueError):
            genai_prices.calc_price(genai_prices.Usage(), model, **lookup)
            known.append(lookup)
    return known
