"""The words by which an answer's choice is read, in English and Chinese. Texts are lower case."""

import re

from tellwhy.text.tokenize import any_of

# The option follows these,
PICKS = any_of("""(?:recommend|suggest)(?:s|ed|ation|ion)? | advise | choose | pick | prefer
    go (?:with|for) | opt for | (?:choice|answer|winner|option|bet) (?:is|would be) | should | avoid
    推荐 | 建议 | 首选 | 选择 | 选(?!项) | 应该 | 答案是""")
# and stands before these.
IS_BEST = any_of("""wins | (?:is|are|be|seems|looks) (?:\\w+ ){0,2}(?:better|best|preferable)
    (?:is|are) (?:not )?recommended | is (?:the way to go|the winner|my pick|my recommendation)
    [更最](?:好|优|佳|合适|适合|划算|值得) | 胜出 | 是首选""")
RATHER_THAN = any_of(
    "over | instead of | rather than | than | 而不是 | 而非 | (?<![对相价])比(?!较)"
)
END_OF_OPTION = any_of("for | as | given | due to | thanks to")
END_OF_CLAUSE = re.compile(
    r"(?<!\d),|,(?!\d)|[;()—]| - |\b(?:but|because|since|which|so)\b|但是?|因为|所以", re.IGNORECASE
)
CONDITION = any_of("if | unless | otherwise | 如果 | 若 | 否则")
NEGATION = any_of("""not | no | never | cannot | [a-z]+n['’]t | unable | avoid | against
    不(?![错过仅但二]) | 没有? | 无法 | 未 | (?<![特区分级类性差])别(?![的人]) | 勿""")
YES = re.compile(r"\W*(?:yes\b|(?:是的?|对|可以|能|会|行)(?!\w))")
NO = re.compile(r"\W*(?:no(?! \w)\b|(?:否|不是?|不对|不可以|不能|不会|不行)(?!\w))")
ORDINALS = frozenset(
    ["first", "second", "third", "former", "latter", "前者", "后者", "第一", "第二"]
)
# They say nothing of what is chosen.
IDLE = any_of("['’](?:d|ll|m|re|s|ve) | option | [我您你的了是] | 可以 | 能够? | 已经? | 被")

# Opposites, written as one word and its negation.
REWRITTEN = [
    (any_of("denied | deny | reject(?:ed)? | declined? | refused?"), "not approved"),
    (any_of("accept(?:ed)? | grant(?:ed)?"), "approved"),
    (any_of("false | incorrect | wrong"), "not true"),
    (any_of("sell"), "not buy"),
    (
        re.compile(r"\b(?:un|in|im)(?=safe|eligible|available|valid|possible|likely|suitable)"),
        "not ",
    ),
    (any_of("拒绝 | 驳回"), "不批准"),
    (any_of("同意 | 通过"), "批准"),
    (any_of("卖出"), "不买入"),
]
