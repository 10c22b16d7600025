import os
from pathlib import Path

import pytest
import tiny

from locas import LocasError
from locas.sources import files
from locas.sources.files import checked_inputs

GERMAN = "Die Wärterin zündet das Licht an.\nDie Größe des Turms überrascht „alle“ Gäste.\n"
FRENCH = "L’été dernier, le gardien a déjà repeint le phare – 20 °C à l’ombre.\n"
CHINESE = "灯塔在海边的岩石上。\n守塔人每天傍晚点灯，天亮以后才休息。\n"
SPARSE = tiny.STORY * 15 + "She didn’t say “café”.\n" + tiny.STORY
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-32", "gb18030"]


def read(content, encoding=None):
    Path("a.txt").write_bytes(content)
    with checked_inputs(["a.txt"], encoding) as inputs:
        return "".join(inputs.files[0])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *((text, e) for text in (GERMAN, FRENCH, SPARSE) for e in (*UNICODE, "cp1252")),
        *((CHINESE, e) for e in UNICODE),
        ("I don’t know.\n", "cp1252"),
        ("Größe\n", "cp1252"),
        ("他说：“谢谢。”她笑了笑，没有回答。\n", "gb18030"),
        ("\ufeff" + CHINESE, "utf-16-be"),
        ("\ufeff" + CHINESE, "gb18030"),
    ],
    ids=lambda value: value[:9],
)
def test_every_encoding_and_line_end_reads_as_the_clean_file(text, encoding, line_end):
    assert read(text.replace("\n", line_end).encode(encoding)) == text.removeprefix("\ufeff")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("你好", "gb18030"),
        ("Смотритель зажигает маяк каждый вечер.", "cp1251"),
        ("これは日本語の文章です。灯台を守る。", "shift_jis"),
        ("這是一個燈塔的故事，瑪拉看守著它。", "big5"),
        ("안녕하세요 오늘 날씨가 좋습니다", "euc_kr"),
        ("Plain words.", "utf-16-le"),
    ],
)
def test_an_encoding_that_cannot_be_told_is_asked_for(text, encoding):
    with pytest.raises(LocasError, match="--encoding"):
        read(text.encode(encoding))
    assert read(text.encode(encoding), encoding) == text


def test_a_stray_byte_in_utf8_is_located_and_not_garbled():
    with pytest.raises(LocasError, match=r"line 3 has a byte that is not \(0x92\)"):
        read(GERMAN.encode() + b"don\x92t")


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        (b"", None, "empty"),
        (b"\xef\xbb\xbf \r\n", None, "empty"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", None, "binary"),
        (b"%PDF-1.4\n1 0 obj", None, "binary"),
        (bytes(range(1, 256)), None, "binary"),
        (b"text " * 20_000 + b"\0", None, "binary"),
        (b"\xff\xfea\0b", None, "not valid utf-16"),
        (b"caf\xe9", "utf-8", "not valid utf-8"),
        (b"text", "klingon", "not a text encoding"),
        (b"text", "hex", "not a text encoding"),
    ],
    ids=lambda value: ascii(value)[:16],
)
def test_what_is_not_text_is_refused(content, encoding, message):
    with pytest.raises(LocasError, match=message):
        read(content, encoding)


def test_an_input_over_the_limit_is_refused():
    with Path("huge.txt").open("wb") as huge:
        huge.truncate(files.MAX_INPUT_BYTES + 1)
    with pytest.raises(LocasError, match="limit of 256 MiB"), checked_inputs(["huge.txt"]):
        pass


def test_a_folder_gives_its_text_files_in_order_and_names_the_rest():
    for name in ("b.md", "a/z.TXT", "a/photo.png", ".git/HEAD.txt", os.fsdecode(b"caf\xe9.txt")):
        Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("docs", name).write_text("Some words.")
    Path("docs/loop").symlink_to(".")

    with checked_inputs(["docs"]) as inputs:
        assert [f.name for f in inputs.files] == ["docs/a/z.TXT", "docs/b.md", "docs/caf\\xe9.txt"]
        assert inputs.passed_over == ["docs/a/photo.png", "docs/loop"]
