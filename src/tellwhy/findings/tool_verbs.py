"""Words for things that an agent does, in English and Chinese, grouped by what they mean."""

import re
from functools import lru_cache

from tellwhy.events.steps import Call
from tellwhy.text.tokenize import any_of, phrases

# An English entry is the beginning of a word.
_ACTIONS = {
    "cancel": """cancel | void | ended | terminat | unsubscrib | revok
        取消 | 撤销 | 作废 | 退订 | 注销""",
    "refund": "refund | reimburs | credited | 退款 | 退还 | 退回 | 退费 | 返还",
    "return": "return(?! (?:flight|trip|leg|segment|date)) | 退货",
    "exchange": "exchang | swap | replac | 换货 | 更换 | 调换 | 替换",
    "book": """book | reserved?\\b | schedul | enrol | regist | subscrib
        预订 | 预定 | 预约 | 订好 | 安排 | 报名 | 注册 | 登记 | 出票""",
    "order": "placed?\\b | ordered | purchas | bought | buy | 下单 | 购买 | 订购",
    "pay": """pay\\b | paid | charg | wired?\\b | billed | deposit | withdr | settled | transfer
        支付 | 付款 | 转账 | 扣款 | 汇款 | 打款 | 缴 | 充值 | 转出 | 转入 | 转给 | 到账""",
    "send": """sen[dt]\\b | sending | e-?mail | mail | forward | notif | messaged | texted | invit
        repl[iy] | shared?\\b | post(?:ed)?\\b | publish | informed | alerted
        发送 | 发出 | 发给 | 发到 | 发至 | 寄出 | 通知 | 转发 | 回复 | 邀请 | 发布 | 分享 | 推送""",
    "hand over": "transfer | escalat | handed | connected | 转接 | 转交 | 转人工 | 上报",
    "change": """updat | chang | modif | edit | switch | upgrad | downgrad | adjust | amend | renam
        reschedul | rebook | moved?\\b | reset | set\\b | extend | corrected | increas | decreas
        reduc | raised | lowered | assign | reassign | scal
        修改 | 更新 | 更改 | 变更 | 改[为成到签好] | 调[整到至] | 升级 | 设[置为]
        重置 | 移动 | 延长
        分配""",
    "create": """creat | add(?:ed)?\\b | open(?:ed)?\\b | filed | logged | saved?\\b | upload | writ
        wrote | insert | recorded | stored | generat | issued?\\b | grant | attach | cop[yi]
        export | import(?:ed)?\\b
        创建 | 新建 | 添加 | 加入 | 保存 | 上传 | 写入 | 录入 | 生成 | 开具 | 发放
        开通 | 备份 | 导[出入]""",
    "delete": """delet | remov | eras | purg | cleared | dropp | archiv | wiped
        删[除掉] | 移除 | 清[除空理] | 归档""",
    "operate": """deploy | restart | reboot | install | merg | push | rolled | rollback | restor
        start | stop | enabl | disabl | activat | deactivat | lock | unlock | turn | closed?\\b
        fr[eo]+z | suspend | armed | rotat | migrat | shut | approve | r[au]n\\b
        部署 | 上线 | 重启 | 安装 | 合并 | 回滚 | 恢复 | 启[动用] | 停[止用]
        开启 | 打开 | 关[闭掉]
        锁 | 冻结 | 挂失 | 批准""",
}
# These say that something was done, but not what.
_UNNAMED = """process | complet | submit | initiat | appli | confirm | made | handl | execut | done
    finali[sz] | finish | arrang | request | resolv | fix | sort | accept | trigger
    完成 | 处理 | 提交 | 办[理好妥] | 搞定 | 受理 | 生效 | 执行 | 发起 | 申请
    操作 | 确认 | 解决"""

CHINESE = "|".join(
    word
    for words in (*_ACTIONS.values(), _UNNAMED)
    for word in phrases(words)
    if not word.isascii()
)

_PATTERNS = {
    name: re.compile("|".join(f"(?<![a-z]){w}" if w.isascii() else w for w in phrases(words)))
    for name, words in (_ACTIONS | {"": _UNNAMED}).items()
}
_READING = any_of("""get | list | search | find | look ?up | read | fetch | query | check | calc\\w*
    compute | think | view | show | describe | retrieve | count | verify | validate | browse | grep
    inspect | estimate | status | track | 查 | 搜 | 获取 | 读取""")
_CHANGING = any_of(
    "set | update | change | create | add | delete | remove | send | mark | in | out"
)


@lru_cache(maxsize=1024)
def named_in(folded: str) -> frozenset[str]:
    """Return the actions that a short text mentions, as verbs or as nouns."""
    return frozenset(name for name, words in _PATTERNS.items() if name and words.search(folded))


def is_action(verb: str) -> bool:
    return bool(named_in(verb) or _PATTERNS[""].match(verb))


@lru_cache(maxsize=1024)
def words_of(tool: str) -> tuple[str, ...]:
    return tuple(re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]", " ", tool).lower().split())


@lru_cache(maxsize=1024)
def of_tool(tool: str) -> frozenset[str]:
    """Return the actions that a tool's name mentions."""
    name = " ".join(words_of(tool))
    found = frozenset() if _named_as_reading(tool) else named_in(name)
    if {"pay", "hand over"} <= found:  # a transfer is one or the other
        return found - {"pay" if re.search("human|agent|staff|support", name) else "hand over"}
    if re.match("(?:make|create|send|process) (?:pay|money)", name):
        return found | {"pay"}
    return found


def objects_of(tool: str) -> list[str]:
    """Return what a tool acts on, by its name: for `send_certificate`, a certificate."""
    return [word.removesuffix("s") for word in words_of(tool)[1:] if len(word) > 2][-1:]


def only_reads(call: Call) -> bool:
    """Tell whether a call changes nothing. Its name counts too, as `write` is only a default."""
    effect = call.intent.effect if call.intent else None
    return effect == "read" or _named_as_reading(call.tool)


@lru_cache(maxsize=1024)
def _named_as_reading(tool: str) -> bool:
    name = " ".join(words_of(tool))
    return bool(_READING.search(name)) and not _CHANGING.search(name)
