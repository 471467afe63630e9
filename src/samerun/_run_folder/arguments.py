"""The script's command line, as text that can be published with the journal."""

from __future__ import annotations

import re
from collections.abc import Sequence

from samerun._journal import EventFields

_HIDDEN = "***"
_MOST_CHARACTERS = 50_000  # Escaped as JSON, they still fit on a journal line.
# How the name of a secret ends. So --tokenizer, --max-tokens and --text-key are not secrets.
_NAME = (
    r"(?:token|secret|passw(?:or)?d|passphrase|credentials?|authorization|(?<![a-z])(?:auth|pass)"
    r"|(?:api|access|account|auth|private|secret|wandb)[-_.]?key(?:[-_]id)?|(?<=--)key)"
)
_OPTION = re.compile(rf"-[\w.-]*{_NAME}", re.IGNORECASE)
# Each pattern matches a secret, after a group of what stays.
_SECRETS = [
    re.compile(pattern, re.IGNORECASE | re.DOTALL)
    for pattern in (
        r"(://)[^\s/]*(?::[^\s@]*)?(?=@)",  # a URL's user and password
        r"(://[^\s?]*\?)(?=[\w.%-]+=)\S*",  # a URL's query
        rf"""({_NAME}["']?\s*[=:]\s*).+""",  # --token=x, db.password=x, {"token": "x"}
        rf"((?<!\S)-[\w.-]*{_NAME}\s+).+",  # a whole command in one argument
        r"(\b)(?:hf_|gh[pousr]_|sk-(?:\w+-)*|AKIA)[a-z0-9]{16}[\w-]*",  # well-known kinds of keys
    )
]


def published(argv: Sequence[str]) -> EventFields:
    """Return the fields of the "start" event for `sys.argv`, without what looks like a secret.

    >>> published(["train.py", "--lr", "0.1", "--hf-token", "abc", "https://me:pw@host/a?sig=1"])
    {'script': 'train.py', 'arguments': ['--lr', '0.1', '--hf-token', '***', 'https://***@host/a?***']}
    """
    shown: list[str] = []
    room, is_secret = _MOST_CHARACTERS, False
    for argument in argv:
        # Python gives bytes that are not UTF-8 as surrogates, which few readers of JSON accept.
        text = str(argument).encode(errors="backslashreplace").decode()
        if (room := room - len(text) - 1) < 0:
            shown.append("...")
            break
        for secret in _SECRETS:
            text = secret.sub(rf"\1{_HIDDEN}", text)
        shown.append(_HIDDEN if is_secret and not text.startswith("--") else text)
        is_secret = bool(_OPTION.fullmatch(text))
    return {"script": "".join(shown[:1]), "arguments": shown[1:]}
