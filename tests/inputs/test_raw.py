import bz2
import gzip
import io
import lzma
import os
import random
import sys
import tarfile
import types
import zipfile

import pytest

import hlotool
from hlotool.inputs import raw

TEXT = 'HloModule m\nENTRY e {\n  ROOT a = f32[] parameter(0), metadata={op_name="größe"}\n}\n'
JUNK = random.Random(0).randbytes(20_000)


def archive(kind):
    buffer = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(buffer, "w") as file:
            file.writestr("a.hlo", TEXT)
    else:
        with tarfile.open(fileobj=buffer, mode="w:gz") as file:
            member = tarfile.TarInfo("a.hlo")
            member.size = 3000
            file.addfile(member, io.BytesIO((TEXT * 100).encode()))
    return buffer.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, bz2.compress])
def test_encodings_and_compression_are_told_by_content(tmp_path, encoding, pack):
    path = tmp_path / "misnamed.pbtxt"
    path.write_bytes(pack(TEXT.replace("\n", "\r\n").encode(encoding)))
    assert str(hlotool.load(path)) == str(hlotool.hlo.parse(TEXT))


def test_bytes_that_are_not_utf8_are_kept():
    assert "größe".encode("latin-1") in str(hlotool.parse(TEXT.encode("latin-1"))).encode(
        errors="surrogateescape"
    )


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(TEXT.encode()))))
    module = hlotool.load("-")
    assert (module.name, module.source) == ("m", "<stdin>")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(content, cause, id=cause)
        for content, cause in [
            (b"", "is empty"),
            (b"// nothing\n", "empty but for comments"),
            (b"Dear all,\n", "found no HLO"),
            (JUNK, "binary data, not HLO"),
            (TEXT.encode("utf-16")[:-1], "text is cut short"),
            (b"\n" + JUNK, "cut short or damaged"),
            (gzip.compress(TEXT.encode())[:-12], "gzip data is cut short"),
            (lzma.compress(TEXT.encode())[:-12], "xz data is cut short"),
            (gzip.compress(TEXT.encode())[:10] + JUNK, "gzip data is damaged"),
            (gzip.compress(gzip.compress(gzip.compress(gzip.compress(b"x")))), "more than 3 times over"),
            (archive("zip"), "zip archive"),
            (archive("tar"), "tar archive"),
            (b"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f" + bytes(16) + JUNK, "Riegeli"),
        ]
    ],
)
def test_bad_input_names_file_cause_and_remedy(tmp_path, content, cause):
    path = tmp_path / "dump"
    path.write_bytes(content)
    with pytest.raises(hlotool.HloError) as caught:
        hlotool.load(path)
    assert cause in caught.value.message
    assert caught.value.source == str(path)
    assert caught.value.hint


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "no such file"), ("x" * 5000, "can't read it")], ids=len
)
def test_paths_that_cannot_be_opened(tmp_path, name, cause):
    with pytest.raises(hlotool.HloError, match=cause):
        hlotool.load(tmp_path / name)


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    path = tmp_path / "huge"
    path.write_text(TEXT * 100)
    os.truncate(path, 1 << 40)  # sparse: reading it would exhaust any memory
    with pytest.raises(hlotool.HloError, match="limit of 1,024 MiB"):
        hlotool.load(path)


@pytest.mark.parametrize(("byte", "cause"), [(b"y", "limit of 8 MiB"), (b"\0", "binary")])
def test_endless_standard_input(monkeypatch, byte, cause):
    monkeypatch.setattr(raw, "MAX_BYTES", 8 << 20)
    endless = types.SimpleNamespace(read=lambda size: byte * size)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(buffer=endless))
    with pytest.raises(hlotool.HloError, match=cause):
        hlotool.load("-")


def test_a_decompression_bomb(monkeypatch):
    monkeypatch.setattr(raw, "EXPANSION_GRACE_BYTES", 1 << 20)
    with pytest.raises(hlotool.HloError, match="over 500 times its size"):
        hlotool.parse(gzip.compress(b" " * (8 << 20)))


def test_a_chip_file_as_powershell_saves_it(tmp_path):
    (tmp_path / "chip.toml").write_text('format = 1\r\nbase = "v5e"\r\nhbm_bytes = 5000\r\n', "utf-16")
    assert hlotool.estimate(hlotool.parse(TEXT), chip=tmp_path / "chip.toml").machine.chip.hbm_bytes == 5000
