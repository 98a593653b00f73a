import pytest

import kernelcache as kc
from kernelcache.settings.settings import read_settings
from kernelcache.support import units

pytestmark = pytest.mark.interpreter

GOOD = {
    units.parse_size: {"5GB": 5e9, "5 GiB": 5 * 2**30, "500m": 5e8, "1.5 kb": 1500, "2Ti": 2**41, "100": 100}
    | {' "5gb"\r': 5e9, "\ufeff7 bytes": 7, 4096: 4096, 5e9: 5e9},
    units.parse_age: {"30d": 2_592_000, "30 Days": 2_592_000, "1.5h": 5400, "10m": 600, "10 mins": 600, "45s": 45}
    | {"2W": 1_209_600, "2 hrs": 7200, "0s": 0},
    units.parse_switch: {"1": True, "true": True, " ON ": True, "No": False, "0\r": False, False: False},
}
BAD = {
    units.parse_size: ["", "GB", "-1", "5 parsecs", "1,5G", "nan", "9" * 400, True],
    units.parse_age: ["30", "d", "5ms", "3 months", "-1d"],
    units.parse_switch: ["2", "maybe"],
}


@pytest.mark.parametrize(
    ("parse", "typed", "meant"), [(parse, *pair) for parse in GOOD for pair in GOOD[parse].items()]
)
def test_values_as_people_type_them(parse, typed, meant):
    assert parse(typed) == meant


@pytest.mark.parametrize(("parse", "typed"), [(parse, typed) for parse in BAD for typed in BAD[parse]])
def test_a_bad_value_is_named(parse, typed):
    with pytest.raises(kc.ArgumentError) as caught:
        parse(typed)
    assert repr(typed) in str(caught.value)


def test_an_argument_wins_over_the_environment(monkeypatch):
    monkeypatch.setenv("HOME", "/home/some one")
    monkeypatch.setenv("KERNELCACHE_DIR", ' "~/my cache"\r')
    monkeypatch.setenv("KERNELCACHE_MAX_SIZE", "1GB")
    monkeypatch.setenv("KERNELCACHE_STRICT", "")
    settings = read_settings(max_size="2MB")
    assert (settings.directory, settings.max_size, settings.strict) == ("/home/some one/my cache", 2_000_000, False)
    assert [settings.origins[name] for name in ("directory", "max_size", "strict")] == [
        "environment",
        "argument",
        "default",
    ]
