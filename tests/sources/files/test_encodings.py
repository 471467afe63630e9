import pytest

from samerun._sources.files.encodings import detect_encoding


@pytest.mark.parametrize("size", [1, 2, 100])
@pytest.mark.parametrize(
    ("text", "lenient", "strict"),
    [
        ("aé€😀".encode(), "utf-8", "utf-8"),
        ("é".encode() + b"\xff", "utf-8", "cp1252"),
        ("a€".encode()[:-1], "utf-8", "cp1252"),
        (b"caf\xe9", "cp1252", "cp1252"),
        ("é".encode() + b"\xe9 \xe9 ", "cp1252", "cp1252"),
    ],
)
def test_the_encoding_does_not_depend_on_the_chunks(text, lenient, strict, size):
    chunks = [text[at : at + size] for at in range(0, len(text), size)]
    assert detect_encoding(chunks.copy) == lenient
    assert detect_encoding(chunks.copy, allow_damage=False) == strict
