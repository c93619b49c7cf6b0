"""What a reply cost, at the user's prices or those of genai-prices. Unknown is None."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tellwhy.errors import UsageError
from tellwhy.events.model_protocol import Usage
from tellwhy.text.json_text import Json

_RATES = ("input", "output", "cache_read", "cache_write")


class Prices:
    """`stated` has US dollars for a million tokens."""

    def __init__(self, model: str, provider: str, stated: Mapping[str, float] | None) -> None:
        if stated is not None and not _is_a_price(stated):
            raise UsageError(
                "price has US dollars for a million tokens, as in {'input': 1, 'output': 5}, and "
                f"perhaps cache_read and cache_write. It is not {stated!r}."
            )
        self._model = model
        self._provider = provider
        self._stated = stated

    def usage(
        self,
        url: str,
        input_tokens: int | None,
        output_tokens: int | None,
        *,
        cache_read: int | None = None,
        cache_write: int | None = None,
        cache_write_1h: int | None = None,
    ) -> Usage:
        """Price a reply. `input_tokens` includes those of the cache."""
        usage = Usage(input_tokens, output_tokens, cached_tokens=cache_read or None)
        if input_tokens is None or output_tokens is None:
            return usage
        plain = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        cached = {
            "cache_read_tokens": cache_read,
            "cache_write_tokens": cache_write,
            "cache_write_1h_tokens": cache_write_1h,
        }
        cached = {name: count for name, count in cached.items() if count}
        usage.cost, usage.context_window = self._cost(url, plain | cached)
        if cached and usage.cost is not None and (whole := self._cost(url, plain)[0]) is not None:
            usage.cache_saving = round(whole - usage.cost, 10)
        return usage

    def openai_usage(self, url: str, usage: Any, input_key: str, output_key: str) -> Usage:
        """Price the `usage` of either of OpenAI's APIs, which name its two counts differently."""
        count, details = token_count(usage, input_key), f"{input_key}_details"
        return self.usage(
            url,
            count,
            _with_thinking(usage, count, token_count(usage, output_key)),
            cache_read=token_count(usage, details, "cached_tokens")
            or token_count(usage, "prompt_cache_hit_tokens"),  # DeepSeek's
            cache_write=token_count(usage, details, "cache_write_tokens"),
        )

    def _cost(self, url: str, counts: Json) -> tuple[float | None, int | None]:
        """Return dollars, and the context window, which only the list knows."""
        listed, window = self._listed_cost(url, counts)
        return (_cost_at(self._stated, counts) if self._stated else listed), window

    def _listed_cost(self, url: str, counts: Json) -> tuple[float | None, int | None]:
        """The address names the provider, unless it is a proxy."""
        import genai_prices

        for lookup in _price_lookups(self._model, url, self._provider):
            with suppress(ValueError):
                price = genai_prices.calc_price(genai_prices.Usage(**counts), self._model, **lookup)
                return float(price.total_price), price.model.context_window
        return None, None


def _cost_at(rates: Mapping[str, float], counts: Mapping[str, int]) -> float:
    cost = counts["input_tokens"] * rates["input"] + counts["output_tokens"] * rates["output"]
    for name in ("cache_read", "cache_write"):
        cost += counts.get(f"{name}_tokens", 0) * (rates.get(name, rates["input"]) - rates["input"])
    return cost / 1e6


def usage_fields(usage: Any) -> Json:
    """Return a reply's counts. Malformed ones count as unknown, and do not cause a retry."""
    return usage if isinstance(usage, dict) else {}


def token_count(usage: Any, *path: str) -> int | None:
    value = usage
    for key in path:
        value = usage_fields(value).get(key)
    return value if type(value) is int and 0 <= value < 10**15 else None


def _with_thinking(usage: Any, input_tokens: int | None, output_tokens: int | None) -> int | None:
    """Return the output's tokens. Some servers count thinking only in the total."""
    total = token_count(usage, "total_tokens")
    if total is None or input_tokens is None:
        return output_tokens
    return max(total - input_tokens, output_tokens or 0)


@lru_cache(maxsize=256)
def context_window(model: str) -> int | None:
    import genai_prices

    try:
        return genai_prices.calc_price(genai_prices.Usage(), model).model.context_window
    except (LookupError, ValueError):
        return None


def _is_a_price(stated: object) -> bool:
    return (
        isinstance(stated, Mapping)
        and {"input", "output"} <= stated.keys() <= {*_RATES}
        and all(type(rate) in (int, float) and 0 <= rate < math.inf for rate in stated.values())
    )


@lru_cache(maxsize=256)
def _price_lookups(model: str, url: str, provider: str) -> list[dict[str, Any]]:
    """Return the look-ups that find the model in the list. One that fails takes a millisecond."""
    import genai_prices

    if provider == "ollama":  # a model there may share its name with a hosted one
        return []
    lookups: list[dict[str, Any]] = [{"provider_api_url": url}, {"provider_id": provider}]
    known = []
    for lookup in lookups:
        with suppress(LookupError, ValueError):
            genai_prices.calc_price(genai_prices.Usage(), model, **lookup)
            known.append(lookup)
    return known
