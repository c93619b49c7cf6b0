"""What a reply cost, by the price list that genai-prices ships. Unknown is None, never zero."""

from functools import lru_cache
from typing import Any

from tellwhy.core.model import Usage


def tokens(value: Any) -> int | None:
    return value if type(value) is int and value >= 0 else None


def priced(model: str, url: str, provider: str | None, **counts: int | None) -> Usage:
    """The server's address names the provider. Behind a proxy, `provider` is assumed."""
    given, written = counts["input_tokens"], counts["output_tokens"]
    if provider is None or given is None or written is None:
        return Usage(given, written)
    import genai_prices

    usage = genai_prices.Usage(**{name: count for name, count in counts.items() if count})
    ways: list[dict[str, Any]] = [{"provider_api_url": url}, {"provider_id": provider}]
    for way in ways:
        try:
            price = genai_prices.calc_price(usage, model, **way)
        except (LookupError, ValueError):
            continue
        return Usage(given, written, float(price.total_price), price.model.context_window)
    return Usage(given, written)


@lru_cache(maxsize=256)
def context_window(model: str) -> int | None:
    import genai_prices

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model).model.context_window
    except (LookupError, ValueError):
        return None
