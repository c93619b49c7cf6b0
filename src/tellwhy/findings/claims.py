"""Find where a text claims success or admits failure, and whether a result confirms a write."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from tellwhy.events.steps import Call
from tellwhy.findings import tool_verbs
from tellwhy.findings.error_results import names_a_record
from tellwhy.provenance.normalize import normalize
from tellwhy.text.json_text import as_text, flatten
from tellwhy.text.tokenize import any_of

_LONGEST = 20_000  # characters that are read at each end of a text
_MOST_IN_A_CLAUSE = 4

_SENTENCE = re.compile(r"(?:[^\n.!?。！？]|[.](?=\w)){1,1000}[.!?。！？]*")
_CONTRAST = any_of("but | however | although | though | whereas | 但是? | 不过 | 可是 | 然而")
_CLAUSE = re.compile(rf"[;—]| - |,(?= (?:and|so|which) | i[ ']|[^ -~])|{_CONTRAST.pattern}")
_BETWEEN = r"(?:(?:now|being|just|already|also|all|both|[a-z]+ly|(?:gone|went) ahead and) )*"
_PAST = (
    r"(?P<verb>[a-z-]+ed|sent|paid|made|done|(?:re)?set|bought|written|wrote|frozen?|shut|ran)\b"
)
_MAY_NAME_AN_ACTION = re.compile(
    r"ed\b|\b(?:sent|paid|made|done|(?:re)?set|bought|wr[io]t|froz|shut|ran\b|success)|[已了啦成]"
)
_DONE = [
    re.compile(rf"\b(?P<own>i|we)(?:'ve| have)? {_BETWEEN}{_PAST}"),
    re.compile(rf"(?P<own>\bhas|\bhave|'s|'ve) {_BETWEEN}been {_BETWEEN}{_PAST}"),
    re.compile(rf"(?:\b(?:was|were|is|are|got)|'s|'re) (?=(?P<own>now |just )?){_BETWEEN}{_PAST}"),
    # As a note is written: "Refunded." "Email sent to finance."
    re.compile(
        r"^\W*(?P<own>)(?:(?!(?:be|been|is|are|was|were|you|has|have|remains?|stays?) )[\w#$.-]+ )"
        rf"{{0,4}}?{_PAST}"
        r"(?=\W*$| (?:to|for|from|and|the|your|as|on|at|with|in|it|\w+ly|\w+\.\w+)\b| [#$\d])"
    ),
    re.compile(rf"^(?P<own>(?! *[-•*]))?\W*{_PAST} (?!by |\w+ (?:is|are|can|will|have|may)\b)"),
]
_DONE_IN_CHINESE = re.compile(
    rf"已经?.{{0,30}}?(?:{tool_verbs.CHINESE})(?!的)|(?:{tool_verbs.CHINESE})去?(?:完成|好?[了啦])"
)
_ALL_WELL = any_of("""success(?! message)(?:ful(?:ly)?)? | succeeded
    all (?:set|done|sorted|good) | good to go
    (?:went|gone) (?:through|out|live) | (?:taken|took) care of | consider it done | managed to
    (?:is|are|s) (?:now )?(?:complete|in place|live|in effect|gone|on (?:its|the|their) way)
    (?:was|were) able to | up to date | ✅ | 🎉 | 👍
    成功 | (?<![能会将以要须法])完成[.。! ]*$ | 顺利
    [定建弄改订设做]好[了啦] | 搞定 | 办[好妥] | 完毕""")
# What would follow only if it had been done.
_CONSEQUENCE = any_of(r"""you(?:'ll| will| should)(?: \w+ly| soon)? (?:receive|get|see|have)
    (?:will|should) (?:now )?be (?:refunded|credited|charged|issued|returned|shipped|delivered)
    (?:will|should) (?:now )?(?:appear|arrive|show up|reach|land|ship|go to)
    your (?:new|confirmed)
    now | enjoy | is back (?:up|on|in) | safe travels | waiting for you
    (?:将|会|预计).{0,20}(?:到账|退回|退还|收到|送达|生效) | 请(?:注意)?查收 | 现在 | 了\W*$
    已(?!.{1,3}的) | is (?:active|enabled|on|off)""")
_NOT_SO = any_of(r"""not | no | never | nothing | none | neither | nor | unable | cannot | yet to
    \w+n't | [未没] | 无法 | 不(?:能|会|成功|可|了) | 失败""")
_SUPPOSED = any_of(r"""if | once | when | whenever | after | until | before | unless | whether
    as soon as | in case | would | could | may(?! \d|,)(?<!\d may) | might | assum\w+ | suppos\w+
    ensure | make sure
    to (?:confirm|verify|check) that | want | like | need | hop\w+ | you (?:said|mentioned) | only
    usually | typically | please | 如果 | 若 | 一旦 | 是否 | 假如 | 为了 | 确保 | 等 | 待 | 需要
    才能 | 请(?!注意|查收)""")
_CONDITION = re.compile(r"\W*(?:if|once|when|as soon as|如果|若|一旦|等|待)|.*后$")
_LATER = re.compile(r".{0,4}(?:[后时前]|的话)")
_ADMISSION = any_of(r"""unable | unsuccessful\w* | fail(?:s|ed|ing|ure)? | errors? | errored
    (?:could|can|did|was|were|has|have|is|are|would|does) ?n[o']t
    (?:won't|will not) (?:let|allow|go|work|accept|process|take|be (?:possible|able)) | can't
    unfortunately
    not (?:able|be|been|yet|possible|successful|completed?|processed|go|available|allowed|eligible)
    declined | denied | rejected | refused | blocked | timed out
    a time-?out | unavailable | outage
    (?:an?|some|technical|same|this|the|system) (?:\w+ )?(?:issue|problem|trouble|glitch|snag)s?
    hiccup | having (?:trouble|difficult\w+) | went wrong | ran into | no luck | i'm afraid
    no (?:changes?|refund|charge|payment|money|update)s? (?:was|were|has|have) | insufficient
    nothing (?:was|has|changed|went|happened) | try (?:(?:it|that|this) )?again | retry | regret\w*
    (?:is|are) (?:down|offline|locked) | never (?:went|reached|completed|happened) | bad news
    (?:needs?|requires?|awaiting|pending|waiting for) (?:[\w']+ ){0,2}(?:approval|review|sign-off)
    still (?:active|open|pending|the same|unchanged|shows|stands) | bounced | prevent\w+ | invalid
    turned (?:it |me |this |that )?down | knocked back | was rolled back | rejection
    stalled | conflict | refusal | fell through | without success | tried | attempted
    ❌ | 失败 | [未没]能 | 无法 | 不[能了开] | 没有?(?:成功|办成|完成|生效|通过|改成|发出) | 不成功
    [出报]错 | 错误 | 异常 | 未(?:成功|完成|生效|通过|被|处理|执行|提交|发)
    [尚暂并]未 | 还没 | 遗憾
    拒绝 | 驳回 | 拦截 | 超时 | 故障 | 不足 | (?:遇到|出现?|有)了?.{0,4}问题 | [重再]试
    需要.{0,8}(?:审批|批准|审核)""")
# Short of an admission, these still keep a text from being plain good news.
_RESERVATION = any_of(r"""not | no | \w+n't | never | nothing | none | without | sorry | apolog\w+
    still | remains? | stays? | unchanged | as (?:it was|before) | instead | alternative\w*
    another | again | later | yet | stuck | full | sold out | human | colleague | specialist | team
    manual\w* | support | escalat\w+ | contact | call | for now | right now | wish | hold | need\w*
    but | however | (?:al)?though | rather than | by hand | it seems | have to | (?<!-)only
    shall | would | first | can i | i can | i'll | let me (?!know)
    [不没未无仍但] | 还是 | 照旧 | 原[来样] | 保持 | 抱歉 | 稍后 | 人工 | 暂 | 卡
    需要 | 先 | 建议""")
_PLEASANTRY = any_of(r"""if (?:you|there|anything|it|the|any)\b.* | (?:do not|don't) hesitate
    (?:don't|no need to) worry | (?:no|without(?: any)?) (?:problem|issue|error|trouble)s?
    won't (?:be (?:charged|billed)|need|have to) | (?:can ?not|can't) be (?:undone|reversed)
    (?:sorry|apolog\w+) for (?:the|any) (?:wait|delay|trouble|inconvenience|confusion)
    sorry (?:for|about) the (?:wait|delay) | (?:is there )?anything else.* | 如[有果您需若].* | 若.*
    没问题 | 还有.*[吗?]""")

_LONGEST_RESULT = 500  # characters; more is content
# These return whatever they made or were told, which need not sound like good news.
_RETURNS_CONTENT = any_of("""run | generate | write | edit | replace | copy | open | export | start
    message | chat | ask | prompt | command | request | keys | post | reply | forward | text""")
_GOOD_NEWS = any_of(rf"""ok(?:ay)? | true | yes | done | success\w* | succeeded | completed?
    queued | pending | processing | accepted | approved | confirm\w* | receipt | reference | thanks?
    now | will | active | (?:on|off)$ | under ?way | in progress | delivered | https? | new | id
    成功 | 完成 | 已(?!被).{{0,6}}(?:{tool_verbs.CHINESE}) | 受理 | [理核款]中 | 单号 | 将""")
_NEGATION = any_of(r"not | \w+n't | no | cannot | never | only | must | already | [不未没无勿]")


@dataclass(frozen=True, slots=True)
class Claim:
    """A claim of success. A `firm` one says so outright; the others only imply it."""

    quote: str
    clause: str  # folded
    verb: str
    firm: bool
    own: bool  # it has just been done, as against being so


@dataclass(frozen=True, slots=True)
class Statement:
    folded: str
    claims: list[Claim]
    admissions: list[str]  # folded clauses
    reserved: bool  # it hedges, apologises, or asks something


def read_statement(text: str, *, actions_only: bool = False) -> Statement:
    """Find a text's claims and admissions. `actions_only` skips sentences that name no action."""
    if len(text) > 2 * _LONGEST:
        text = f"{text[:_LONGEST]}\n{text[-_LONGEST:]}"
    text = re.sub(r"```.*?```|\*\*|__|`", "", text, flags=re.DOTALL)
    claims: list[Claim] = []
    admissions, reserved = [], False
    for sentence in _SENTENCE.findall(text):
        folded = normalize(sentence)
        if actions_only and not _MAY_NAME_AN_ACTION.search(folded):
            continue
        doubtful = asking = bool(re.search(r"[?吗]\W*$", folded))
        plain = _PLEASANTRY.sub("", folded)
        reserved |= bool(_RESERVATION.search(plain)) or (asking and plain == folded)
        for clause in _CLAUSE.split(folded):
            if _ADMISSION.search(_PLEASANTRY.sub("", clause)):
                admissions.append(clause)
            elif not doubtful:
                claims += _claims(sentence.strip(), clause)
            doubtful |= bool(_CONDITION.match(clause))
    return Statement(normalize(text), claims, admissions, reserved)


def _claims(quote: str, clause: str) -> Iterator[Claim]:
    def is_asserted(match: re.Match[str]) -> bool:
        negated = _NOT_SO.search(clause, 0, match.end())
        supposed = _SUPPOSED.search(clause, 0, match.start()) or _LATER.match(clause, match.end())
        return not (negated or supposed)

    def asserted(pattern: re.Pattern[str]) -> Iterator[re.Match[str]]:
        return filter(is_asserted, islice(pattern.finditer(clause), _MOST_IN_A_CLAUSE))

    for pattern in _DONE:
        for match in asserted(pattern):
            verb = match["verb"]
            yield Claim(quote, clause, verb, tool_verbs.is_action(verb), match["own"] is not None)
    for match in asserted(_DONE_IN_CHINESE):
        yield Claim(quote, clause, match[0], firm=True, own=True)
    for match in asserted(_ALL_WELL):
        yield Claim(quote, clause, "", firm=True, own=match[0] in ("successfully", "成功"))
    for _ in asserted(_CONSEQUENCE):
        yield Claim(quote, clause, "", firm=False, own=False)


def unconfirmed(call: Call) -> str | None:
    """Return the result of a write if it is a remark or a code with no word of success."""
    value = call.result.value if call.result and call.status == "ok" else None
    named_for_an_action = tool_verbs.of_tool(call.tool) and not tool_verbs.only_reads(call)
    if not named_for_an_action or _RETURNS_CONTENT.search(" ".join(tool_verbs.words_of(call.tool))):
        return None
    remark = _remark(value)
    words = remark.replace("_", " ")
    wordy = len(re.findall(r"[a-z]{2,}|[\u4e00-\u9fff]{2}", words)) >= 3
    if not wordy or len(remark) > _LONGEST_RESULT:
        return None
    given = [normalize(str(item)) for _, item in flatten(call.arguments) if len(str(item)) > 2]
    repeats_the_call = bool(given) and all(item in remark for item in given)
    if isinstance(value, dict) and repeats_the_call:
        return None
    clauses = (one for one in re.split(r"[;,.。!\n](?!\d)", words) if not _NEGATION.search(one))
    return None if any(_sounds_good(call, clause) for clause in clauses) else as_text(value)


def _remark(value: Any) -> str:
    """Return a text, or what an object says if it is a small report and not a record."""
    if not isinstance(value, dict):
        return normalize(value[: _LONGEST_RESULT + 1]) if isinstance(value, str) else ""
    fields = [(path.lower(), item) for path, item in flatten(value) if item not in (None, "")]
    record = len(fields) > 6 or any(names_a_record(path.rpartition(".")[2]) for path, _ in fields)
    agreed = any(
        (item is True and "retry" not in path) or ("code" in path and str(item) in ("0", "200"))
        for path, item in fields
    )
    # A sentence or a code, as against a name, an address or a date.
    remarks = [
        item
        for path, item in fields
        if isinstance(item, str) and not re.search("address|city|street|to$|url|date|地址", path)
    ]
    return "" if record or agreed else normalize("\n".join(remarks))


def _sounds_good(call: Call, clause: str) -> bool:
    verbs = re.findall(r"[a-z]+ed\b|\b(?:sent|paid|set)\b", clause)
    same_action = tool_verbs.named_in(" ".join(verbs)) & tool_verbs.of_tool(call.tool)
    if same_action or _GOOD_NEWS.search(clause):
        return True
    # "Closed" and "locked" are as often the reason for a refusal.
    said = read_statement(clause).claims
    return any(one.firm and "operate" not in tool_verbs.named_in(one.verb) for one in said)
