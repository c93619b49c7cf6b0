"""What a user insists on, in English and Chinese: for the task at hand, or for good."""

from tellwhy.core.words import sentences
from tellwhy.evidence.phrases import any_of
from tellwhy.evidence.spellings import fold

_FOR_GOOD = """remember | note that | don'?t forget | keep in mind | always | never(?! mind)
    from now on | in (?:the )?future | going forward | every time | call me | (?:i|we) prefer
    (?:i'?m|i am) (?:allergic|an? veg\\w+|intolerant) | i (?:hate|dislike|can'?t (?:eat|stand))
    记住 | 记得 | 别忘 | 牢记 | 以后 | 今后 | 永远 | 总是 | 每次 | 一律 | 叫我 | 过敏
    我(?:更|不)?喜欢 | 我不[吃喝]"""
_FOR_NOW = """must | mustn'?t | do not | don'?t | cannot | can'?t | should(?:n'?t)? | only | no
    avoid | without | unless | except | at (?:most|least) | (?:more|less|later|earlier) than
    under | within | before | by | limit | budget | deadline | maximum | max | minimum | make sure
    be sure | ensure | keep | use | important | require\\w* | (?:answer|reply|respond|write) in
    必须 | 务必 | 一定 | 不[要能得许准可用] | 别 | 禁止 | 严禁 | 只 | 仅 | 除[非了] | 避免
    至[多少] | 最[多少] | 超过 | 以[内下上] | 之前 | 预算 | 上限 | 截止 | 确保 | 注意 | 重要
    请用"""
_LASTING, _BINDING = any_of(_FOR_GOOD), any_of(f"{_FOR_GOOD}\n{_FOR_NOW}")


def statements(text: str) -> list[str]:
    """Its sentences that ask nothing."""
    found = (text[start:end] for start, end in sentences(text))
    return [one for one in found if not one.rstrip("。").endswith(("?", "？", "吗", "呢"))]


def is_lasting(sentence: str) -> bool:
    return bool(_LASTING.search(fold(sentence)))


def is_binding(sentence: str) -> bool:
    """Wide on purpose: a sentence too many costs a few tokens, and one too few a broken promise."""
    return bool(_BINDING.search(fold(sentence)))
