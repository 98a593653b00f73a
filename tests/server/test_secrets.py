"""No command, report, log or page shows a secret that an entry holds."""

import json
import logging
import subprocess
import sys
import textwrap

import pytest

import kernelcache as kc
from kernelcache.entries.file_diff import diff_of
from kernelcache.entries.key import digest
from tests.artifacts import write_bundle
from tests.server.pages import event, report
from tests.servers import Service


def kernel(number):
    """An entry with secrets in every field. Each has the word hunter in it."""
    source = f'#define DB_PASSWORD "hunter-source{number}"\n__global__ void k() {{}}\n'.encode()
    parts = {
        "source": digest(source),
        "options": f"-O3\n-DHF_TOKEN=hunter-option{number}\n-DCOPY=hunter-option{number}\n-DNUM_TOKENS={number}28",
        "flags": f"-DAPI_KEY={'hunter' * 60}{number}",
        "access token": f"hunter-part{number}",
    }
    return kc.Entry(
        kc.Key(parts, "sm_90", f"cc -DSECRET=hunter-toolchain{number}"),
        b"",
        name="k --password=hunter-name",
        files={"k.cu": source},
        details={"constexprs": f"API_KEY: 'hunter-detail{number}'"},
        labels={"options": "AUTH_TOKEN=hunter-label"},
        log=f"warning: unused 'hunter-source{number}'",
        created=1e9 + number,
    )


OLD, NEW = kernel(1), kernel(2)


def test_the_commands_hide_them_and_the_store_keeps_them(folder, cli, tmp_path):
    for number, each in enumerate((OLD, NEW)):
        kc.Cache().insert(each)
        write_bundle(tmp_path / f"{number}.kcb", [each])
    cli("push", remote := tmp_path / "remote")
    explaining = [["show", NEW.id], ["why", NEW.id], ["diff", tmp_path / "0.kcb", tmp_path / "1.kcb"], ["ls"]]
    for command in (*explaining, ["ls", "--remote", remote], ["ls", "--group-by", "name"]):
        for printed in (cli(*command), json.dumps(cli(*command, "--json"))):
            assert "hunter" not in printed
            assert "***" in printed
    assert "-DNUM_TOKENS=128 -> -DNUM_TOKENS=228" in (why := cli("why", NEW.id))
    assert "-DHF_TOKEN=*** -> -DHF_TOKEN=***" in why
    assert "#define DB_PASSWORD ***" in why
    assert kc.Cache().get(NEW.key) == NEW


def test_no_word_of_a_secret_with_spaces_is_shown_among_a_compilers_implied_options(folder, cli, tmp_path):
    (tmp_path / "a.c").write_text("int a;")
    command = ["gcc", '-DPASSPHRASE="correct horse battery"', "-c", "a.c"]
    subprocess.run([sys.executable, "-m", "kernelcache.integrations.launcher", *command], cwd=tmp_path, check=True)
    shown = json.dumps(cli("show", "a.c", "--json"))
    assert "implied options" in shown
    assert not any(word in shown for word in ("correct", "horse", "battery"))


def test_the_log_and_a_strict_miss_hide_them(folder, caplog):
    def compile_in(cache):
        with cache.claim(NEW.key, name=NEW.name) as claim:
            claim.publish(b"")

    kc.Cache().insert(OLD)
    with pytest.raises(kc.CacheMissError) as refused:
        compile_in(kc.Cache(strict=True))
    with caplog.at_level(logging.DEBUG, "kernelcache"):
        compile_in(kc.Cache())
        kc.Cache().bypass("it has -DHF_TOKEN=hunter2", name="other")
    for text in (str(refused.value), caplog.text):
        assert "hunter" not in text
        assert "-DHF_TOKEN=***" in text


def test_a_report_hides_them_even_if_an_earlier_release_wrote_it(folder, cli, tmp_path):
    code = textwrap.dedent("""
        import kernelcache as kc, os
        with kc.Cache().claim(kc.Key({"o": f"-DHF_TOKEN={os.getpid()}hunter"}), name="k") as claim:
            claim.publish(b"")
    """)
    for _ in range(2):
        printed = cli("run", "--report", path := tmp_path / "r.json", "--", sys.executable, "-c", code)
    assert "-DHF_TOKEN=*** -> -DHF_TOKEN=***" in printed
    assert "hunter" not in printed + path.read_text()
    path.write_text(json.dumps(report("job", event("k", reason="o PASSWORD=hunter1 -> PASSWORD=hunter2")).to_json()))
    assert "PASSWORD=*** -> PASSWORD=***" in cli("report", path)


def test_a_diff_of_two_builds_hides_them():
    old, new = ({"k.cu": f"int x = {n};\n{' ' * 300}password = '{'hunter' * 50}{n}';".encode()} for n in (1, 2))
    assert "+int x = 2;" in (lines := diff_of(old, new))
    assert "hunter" not in "".join(lines)
    assert "secrets" in diff_of({"k": b"SECRET=hunter1"}, {"k": b"SECRET=hunter2"})[0]


def test_the_page_hides_them_and_its_search_does_not_find_them(tmp_path):
    with Service(tmp_path / "server") as service:
        for each in (OLD, NEW):
            kc.Cache(service.store).insert(each)
        for view in ("/", "/?view=entries", f"/?entry={NEW.id}", "/?q=API_KEY"):
            page = service.request("GET", view)[1].decode()
            assert "hunter" not in page
            assert OLD.id[:8] in page
        for word in ("hunter", "option2", "detail2", "part2", "toolchain2"):
            assert NEW.id[:8] not in service.request("GET", f"/?q={word}")[1].decode()
