"""Users' files read the same however they were saved."""

from pathlib import Path

import pytest

import dsenv
from dsenv.util.text import read_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16"]


def saved(raw):
    Path("file").write_bytes(raw)
    return read_text(Path("file"), "file")


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
@pytest.mark.parametrize(
    "text", ["", "trl", "#a\n1", "-r dépendances.txt\n", "-e ./Übung\n", "# “why” \u2013 café\ntorch\n"]
)
def test_accents_survive_in_paths_and_comments(text, encoding):
    assert saved(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_other_scripts_and_pasted_colours(encoding):
    assert (
        saved("# 依赖 ━━ 😀\n./中文\n\x1b[32mtorch\x1b[0m\xa0>=2\n".encode(encoding))
        == "# 依赖 ━━ 😀\n./中文\ntorch >=2\n"
    )


@pytest.mark.parametrize(
    ("comment", "encoding"), [("训练依赖亅", "gbk"), ("依存、関係", "shift_jis"), ("Зависимости", "cp1251")]
)
def test_a_comment_in_any_code_page_leaves_the_rest_alone(comment, encoding):
    assert saved(f"# {comment}\ntorch==2.4.1\n".encode(encoding)).splitlines()[1:] == ["torch==2.4.1"]


@pytest.mark.parametrize("text", ["→", "1→", "#Ж1\n", "./café # ©\u2019"])
def test_valid_utf_8_is_never_taken_for_a_code_page(text):
    assert saved(text.encode()) == text


def test_big_endian_utf_16_is_read_by_its_mark():
    assert saved("\ufeff./café\n".encode("utf-16-be")) == "./café\n"


@pytest.mark.parametrize("raw", ["trl".encode("utf-32"), "trl".encode("utf-16-le"), "trl".encode("utf-16")[:-1]])
def test_what_cannot_be_read_is_refused_with_its_cause(raw):
    with pytest.raises(dsenv.InputError, match="UTF-16") as refusal:
        saved(raw)
    assert "save it as UTF-8" in refusal.value.hint
