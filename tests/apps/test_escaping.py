import pytest

from hfi.apps.escaping import escape_unprintable
from tests.support.names import DISGUISED_NAMES, ORDINARY_NAMES


@pytest.mark.parametrize("name", ORDINARY_NAMES)
def test_ordinary_names_are_not_escaped(name):
    assert escape_unprintable(name) == name


def test_invisible_characters_and_undecodable_bytes_are_escaped():
    assert {name: escape_unprintable(name) for name in DISGUISED_NAMES} == DISGUISED_NAMES
    assert escape_unprintable("\x1b[2J\n\x85\udcff") == r"\x1b[2J\n\x85\udcff"
