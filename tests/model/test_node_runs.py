from hypothesis import given
from hypothesis import strategies as st

from backend.agent.node_runs import pack, unpack

names = st.builds(
    "{}{}{}".format, st.sampled_from(["n", "r1n", "n0"]), st.integers(7, 12), st.sampled_from(["", "-ib"])
)


@given(st.lists(st.tuples(names | st.just("head"), st.integers(1, 2))))
def test_any_list_of_nodes_comes_back_in_its_order(nodes):
    assert list(unpack(pack(nodes))) == nodes


def test_consecutive_names_make_one_run():
    assert pack((f"n{number:02}-ib", 4) for number in range(1, 5001)) == [("n01-ib", 4, 5000)]
