import pytest

from corepair.placement.host_names import HostNameResolver


@pytest.mark.parametrize(
    ("known", "name", "expected"),
    [
        (["cmp1", "cmp10"], "CMP1.example.org", "cmp1"),
        (["CMP1.example.org"], "cmp1", "CMP1.example.org"),
        (["cmp1.east", "cmp1"], "CMP1.east.", "cmp1.east"),
        (["cmp1", "CMP1"], "CMP1", "CMP1"),
        (["z\u00fcrich-1"], "ZU\u0308RICH-1.example.org", "z\u00fcrich-1"),
        (["zu\u0308rich-1"], "z\u00fcrich-1", "zu\u0308rich-1"),
    ],
)
def test_resolve_name_matches_variants_of_one_host(known, name, expected):
    assert HostNameResolver(known).resolve_name(name) == expected


@pytest.mark.parametrize(
    ("known", "name"),
    [(["cmp1.east"], "cmp1.west"), (["cmp1.east", "cmp1.west"], "cmp1"), (["10"], "10.0.0.1")],
)
def test_resolve_name_returns_none_for_ambiguous_name(known, name):
    assert HostNameResolver(known).resolve_name(name) is None
