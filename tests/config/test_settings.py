import copy

from hypothesis import given
from hypothesis import strategies as st

from easyfl_ext.config.settings import Settings, settings_copier

KEYS = st.sampled_from("abc")
VALUES = st.recursive(st.integers(), lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)


def empty_at_every_depth(value):
    if isinstance(value, dict | list):
        assert type(value) in (Settings, list)
        for item in value.values() if isinstance(value, dict) else value:
            empty_at_every_depth(item)
        value.clear()


@given(st.dictionaries(KEYS, VALUES))
def test_a_change_to_one_copy_reaches_neither_the_config_nor_the_next_copy(tree):
    original, copy_tree = copy.deepcopy(tree), settings_copier(tree)
    empty_at_every_depth(copy_tree())
    assert repr(copy_tree()) == repr(tree) == repr(original)
