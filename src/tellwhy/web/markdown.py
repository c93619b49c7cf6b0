"""Render what a model wrote in Markdown. It can load nothing, run nothing and hide nothing."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.renderer import RendererHTML
from markdown_it.token import Token
from markupsafe import Markup

from tellwhy.web.source_links import Link
from tellwhy.web.trees import shown, with_links

_WORD = re.compile(r"[^\W\d_]{2,}|\d{2,}")
_MAY_BE_MARKUP = re.compile(r"[*_`~\[<&\\\n\r]|^(?:[\s#>+-]|\d+[.)])")
_LINK_TAG = re.compile(r"</?(?:a|span)\b[^>]*>")
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)


def markdown(text: str, links: Mapping[str, Link]) -> Markup:
    """`links` lead from the words of an answer to their sources."""
    if not _MAY_BE_MARKUP.search(text):  # as many replies are, and parsing takes time
        return Markup(f"<p>{with_links(text, links)}</p>")
    html = _parser.render(text, {"links": links, "in_link": False})
    # Markdown drops some text, such as the cells of a row that is too long.
    unlinked = _LINK_TAG.sub("", html)  # a link may begin inside a word, as in 订单A-100
    if not all(word in html or word in unlinked for word in set(_WORD.findall(text))):
        html = f'<p class="said">{with_links(text, links)}</p>'
    return Markup(html)


class _Renderer(RendererHTML):
    """Each public method renders the tokens that it is named for."""

    def text(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return with_links(tokens[idx].content, {} if env["in_link"] else env["links"])

    def code_inline(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return f"<code>{self.text(tokens, idx, options, env)}</code>"

    def fence(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        code = self.text(tokens, idx, options, env)
        return f'<pre title="{shown(tokens[idx].info)}">{code}</pre>'

    code_block = fence

    def link_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["in_link"] = True
        return _opening(tokens[idx], "href")

    def link_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        env["in_link"] = False
        return "</a>"

    def image(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """An image's address can carry data out, so it is shown and not fetched."""
        token = tokens[idx]
        said = shown(f"{token.content} ({token.attrs['src']})".strip())
        return said if env["in_link"] else f"{_opening(token, 'src')}{said}</a>"

    def heading_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return "<h4>"  # below the page's own

    def heading_close(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        return "</h4>"

    def list_item_open(self, tokens: Sequence[Token], idx: int, options: Any, env: Any) -> str:
        """An item keeps its own number, by which a user may choose it."""
        return f'<li value="{shown(tokens[idx].info)}">' if tokens[idx].info else "<li>"


def _opening(token: Token, name: str) -> str:
    address = shown(str(token.attrs[name]))
    return f'<a href="{address}" title="{address}" target="_blank" rel="noopener noreferrer">'


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_SAFE_LINK.match(url))


_parser = _Parser("commonmark", {"html": False, "breaks": True}, renderer_cls=_Renderer)
_parser.enable(["table", "strikethrough"]).disable("reference")
