from kernelcache.entries.file_diff import diff_of


def text(lines):
    return "".join(f"{line}\n" for line in lines).encode()


def test_a_change_deep_in_a_long_text_has_its_own_line_numbers():
    old = list(range(1, 50_001))
    new = [*old[:29_999], "changed", *old[30_000:]]
    expected = ["@@ -29998,5 +29998,5 @@", " 29998", " 29999", "-30000", "+changed", " 30001", " 30002"]
    assert diff_of({"k.ptx": text(old)}, {"k.ptx": text(new)})[2:] == expected
    assert diff_of({"k.ptx": text(old)}, {"k.ptx": text([0, *new])})[3:] == ["+0", " 1", " 2", "..."]


def test_it_is_short_whatever_has_changed():
    old, new = ({f"f{n}": text(f"{mark}{line}" * 200 for line in range(99)) for n in range(9)} for mark in "ab")
    lines = diff_of(old, new)
    assert len(lines) < 100
    assert max(map(len, lines)) < 200
    assert lines[-1] == "... and 5 more files"
    assert "x2y" in diff_of(*({"meta": b"x" * 900 + n + b"y" * 900} for n in (b"1", b"2")))[-1]


def test_every_kind_of_difference_is_said():
    assert diff_of({"a": b"", "b": b"\0\1"}, {"b": b"\0\1", "a": b""}) == []
    assert diff_of({"a": b""}, {"b": b""}) == ["a: only in the stored entry", "b: only in the new build"]
    for old, new, offset in ((b"\0\1", b"\0\1\2", 2), (b"\xff", b"", 0), (b"text\n", b"text", 4)):
        (line,) = diff_of({"a": old}, {"a": new})
        assert line == f"a: {len(old)} bytes stored, {len(new)} bytes now; they first differ at offset {offset}"
