"""Whether an error is one that its tool said could happen. Both are free text, so words decide."""

import re
from collections.abc import Sequence

from tellwhy.evidence.phrases import any_of
from tellwhy.evidence.spellings import fold

_SAME = {
    "missing": any_of("""no such | there is no | not found | unknown | does(?: not|n't) exist | 404
        不存在 | [未没]找到 | 找不到"""),
    "down": any_of("""unavailable | unreachable | offline | outage | 50[023]
        connection ?(?:error|refused) | 不可用 | 宕机 | 故障"""),
    "timeout": any_of("timed? ?out | took longer | 504 | 超时"),
    "throttled": any_of("rate.limit(?:ed)? | too many requests | 429 | 限流 | 频繁"),
    "forbidden": any_of("""unauthori[sz]ed | permission denied | not (?:allowed|permitted) | 40[13]
        无权限? | 权限不足"""),
}
_FILLER = any_of("an? | the | is | are | was | be | to | of | in | or | if | it | than | may | can")


def declared_mode(error: str, modes: Sequence[str]) -> str | None:
    """The mode with most of its words in the error, if that is more than half of them."""
    said = _words(error[:2000])
    shares = {mode: len(words & said) / len(words) for mode in modes if (words := _words(mode))}
    best = max(shares, key=shares.__getitem__, default=None)
    return best if best and shares[best] > 0.5 else None


def _words(text: str) -> set[str]:
    folded = fold(text)
    for word, spellings in _SAME.items():
        folded = spellings.sub(f" {word} ", folded)
    english = {word[:5] for word in re.findall(r"[a-z\d]+", _FILLER.sub("", folded))}
    return english | set(re.findall(r"[\u4e00-\u9fff]", folded))
