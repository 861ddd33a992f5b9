from contextlib import suppress

import pytest
from ClusterShell.NodeSet import NodeSet
from hypothesis import given
from hypothesis import strategies as st

from backend.model.errors import UsageError
from backend.model.nodesets import MAX_NODES, expand, fold


@pytest.mark.parametrize(
    "text", ["n[01-03,10]", " n[01 - 03, 10] ", "n01 n02\nn03, n10,", "n[01-10]!n[04-09]"]
)
def test_a_node_set_as_people_type_it(text):
    assert expand(text) == ["n01", "n02", "n03", "n10"]


def test_names_come_in_natural_order():
    assert expand("n10,n2,m1") == ["m1", "n2", "n10"]


def test_padding_survives_folding():
    names = ["c1", "c01", "c001", "r1n08", "r2n08"]
    assert sorted(expand(fold(names))) == sorted(names)


@given(st.sets(st.from_regex(r"\A[a-c]{1,2}[0-9]{0,3}(-ib[0-9]{1,2})?\Z"), min_size=1))
def test_any_names_survive_folding(names):
    assert set(expand(fold(names))) == names


@pytest.mark.parametrize(
    "text", ["n[1-999999999]", "r[1-999]n[1-999]", f"n[1-{'9' * 5000}]", "n[1-60000],m[1-60000]"]
)
def test_a_huge_set_is_refused_before_it_is_expanded(text):
    with pytest.raises(UsageError, match=f"{MAX_NODES:,}"):
        expand(text)


_SPAN = st.builds("[{}-{}]".format, st.integers(0, 5), st.integers(5, 11))
_OPERAND = st.one_of(st.just("n5"), _SPAN.map("n{}".format), st.builds("r{}n{}".format, _SPAN, _SPAN))


@given(_OPERAND, st.lists(st.tuples(st.sampled_from(",!&^"), _OPERAND), max_size=4))
def test_operators_mean_what_they_do_to_clush(first, rest):
    text = first + "".join(map("".join, rest))
    assert set(expand(text)) == set(NodeSet(text))


@pytest.mark.parametrize("text", ["n[-200000-200000]", "n[1-999999999]x[/]", "n[1-999999999]x[-]"])
def test_a_range_that_would_escape_the_count_is_refused(text):
    with pytest.raises(UsageError, match="not a node set"):
        expand(text)


def test_a_range_takes_a_step():
    assert expand("n[01-07/3]") == ["n01", "n04", "n07"]


@pytest.mark.parametrize("text", ["!n1", "n1!", "n1!!n2", "n1,!n2", "&"])
def test_an_operator_needs_both_its_sides(text):
    with pytest.raises(UsageError, match="not a node set"):
        expand(text)


@pytest.mark.parametrize("text", ["", "n[1-", "n[3-1]", "@all", "n*", "-oProxyCommand", "n1;id", "../x"])
def test_what_is_not_a_node_set_is_refused(text):
    with pytest.raises(UsageError, match="not a node set"):
        expand(text)


@given(st.text("n01[]-,/!&^ .", max_size=14))
def test_any_text_is_read_or_refused(text):
    with suppress(UsageError):
        assert all(name and name[0] not in "-." for name in expand(text))
