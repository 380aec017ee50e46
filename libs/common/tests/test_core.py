import pytest

from refab_common.contracts.base import Model
from refab_common.contracts.events import NodeRemoved
from refab_common.core import Core, handles


class EmptyCore(Core):
    name = "empty"


class Part:
    @handles
    def node_removed(self, event: NodeRemoved) -> None:
        pass


def test_two_parts_of_a_core_cannot_handle_the_same_message():
    core = EmptyCore(Model())
    core.add_handlers_of(Part())
    with pytest.raises(TypeError, match=r"second handler.*NodeRemoved"):
        core.add_handlers_of(Part())
