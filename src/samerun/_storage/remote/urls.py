"""A URL, split into the part that may be shown and the parts that may be credentials."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

_WEB = ("http", "https")
# Outside HTTP a question mark is a wildcard, unless a parameter follows.
_QUERY = re.compile(r"\?(?=[\w.%-]+=)")
_HOST = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_CHAINED = re.compile(r"::[A-Za-z][A-Za-z0-9+.-]*://")


@dataclass(frozen=True, slots=True)
class Url:
    scheme: str
    host: str
    path: str
    """Empty, or with its first slash."""
    user: str = field(repr=False)
    """`user:password@`, or empty."""
    query: str = field(repr=False)
    """With its question mark, or empty."""

    @classmethod
    def parse(cls, text: str) -> Url:
        """Split a URL. No error quotes it, since it may hold a secret.

        >>> Url.parse("https://me:secret@host:8443/a/b.csv?signature=secret#top").location
        'https://host:8443/a/b.csv'
        >>> Url.parse("s3://bucket/day=1/part-?.csv").location
        's3://bucket/day=1/part-?.csv'
        """
        scheme, _, rest = text.partition("://")
        scheme, query = scheme.lower(), ""
        if scheme in _WEB:
            rest, mark, query = rest.partition("#")[0].partition("?")
            query = mark + query
        elif _CHAINED.search(rest):
            raise ValueError("Chained URLs (a://::b://) cannot be read. Pass the files' own URL.")
        elif match := _QUERY.search(rest):
            rest, query = rest[: match.start()], rest[match.start() :]
        authority, slash, path = rest.partition("/")
        user, at, host = authority.rpartition("@")
        if "@" in text and not _HOST.fullmatch(host):
            raise ValueError(
                f"A {scheme}:// URL seems to hold a password with '/', '?' or '#' in it. "
                "Percent-encode it, or give the credentials outside the URL."
            )
        if scheme in ("abfs", "abfss") and ":" not in user:  # container@account
            return cls(scheme, authority, slash + path, "", query)
        return cls(scheme, host, slash + path, user + at, query)

    @property
    def is_web(self) -> bool:
        return self.scheme in _WEB

    @property
    def location(self) -> str:
        return f"{self.scheme}://{self.host}{self.path}"

    def with_credentials(self) -> str:
        return f"{self.scheme}://{self.user}{self.host}{self.path}{self.query}"

    def scrub(self, text: str) -> str:
        """Return a library's error message without this URL's credentials.

        >>> Url.parse("ftp://ann:p%40ss@host/a").scrub("530 p@ss is wrong")
        '530 *** is wrong'
        """
        values = [pair.partition("=")[2] for pair in self.query.split("&")]
        secrets = {*self.user[:-1].split(":", 1), *values}
        for secret in sorted({*secrets, *map(unquote, secrets)} - {""}, key=len, reverse=True):
            text = text.replace(secret, "***")
        return text
