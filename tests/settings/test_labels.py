"""A run's labels and its job's name, as people type them."""

import pytest

import kernelcache as kc
from kernelcache.settings.labels import parse_labels
from kernelcache.settings.settings import read_settings

LABELS = {"team": "vision", "env": "prod"}


@pytest.mark.parametrize(
    "text",
    [
        "team=vision,env=prod",
        '\ufeff"team=vision,env=prod"\r\n',
        " TEAM = vision ; Env = 'prod', ",
        "team=vision env=prod",
        'team="vision"\r\nenv="prod"\r\n',
        "team=vision,owner=,env=prod,team=vision",
        "owner= team=vision\tenv=prod",
    ],
)
def test_labels_as_people_type_them(text, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_LABELS", text)
    assert (read_settings().labels, read_settings().problems) == (LABELS, ())


def test_a_value_keeps_its_case_its_spaces_and_what_is_quoted():
    text = 'example.com/name=Big Model,tags="a,b; c=d",sum=a=b'
    assert parse_labels(text) == {"example.com/name": "Big Model", "tags": "a,b; c=d", "sum": "a=b"}


@pytest.mark.parametrize(
    ("text", "word"),
    [
        ("team=vision,prod", "'prod'"),
        ("team:vision", "no ="),
        ("=vision", "key"),
        ("team=a,team=b", "twice"),
        ("team=\x1b[2J", "printed"),
        ("team=" + "x" * 201, "200"),
        ("x" * 101 + "=1", "100"),
        (",".join(f"k{number}=1" for number in range(17)), "16"),
        ("a=" + " " * 100_000 + "b", "8,192"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_label_is_named_and_stops_no_library_call(text, word, monkeypatch, folder):
    monkeypatch.setenv("KERNELCACHE_LABELS", text)
    (problem,) = (settings := kc.Cache().settings).problems
    assert word in problem
    assert settings.labels == {}


@pytest.mark.parametrize(
    "value", ['"team=vision,env=prod"', '["team=vision", "env=prod"]', '{Team = "vision", env = "prod"}']
)
def test_a_config_file_has_labels_and_a_job_but_cannot_turn_auto_on(value, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELCACHE_CONFIG", str(path := tmp_path / "kernelcache.toml"))
    path.write_text(f"job = 'train'\nlabels = {value}")
    assert (read_settings().job, read_settings().labels) == ("train", LABELS)
    path.write_text("auto = true")
    assert "set KERNELCACHE_AUTO" in read_settings().config_fault
