"""The HTML that a notebook displays for dumps and results."""

import html
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

ROWS = 30


def table(lines: Iterable[str], frame: "pd.DataFrame", total: int) -> str:
    """Some lines of text above the first rows of a table. All of it is escaped."""
    first, *rest = (html.escape(line) for line in lines if line)
    text = "<br>".join([f"<b>{first}</b>", *rest])
    more = f"<p>and {total - len(frame):,} more; see to_frame()</p>" if total > len(frame) else ""
    body = frame.to_html(index=False, na_rep="", justify="left")
    # The two classes keep MathJax away from dollar signs in names.
    page = f'<div class="tex2jax_ignore mathjax_ignore"><p>{text}</p>{body}{more}</div>'
    return page.encode("utf-8", "backslashreplace").decode()
