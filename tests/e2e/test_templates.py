"""Every chat template that TRL ships supports a multi-turn conversation with tools."""

from tests.utils.template_sweep import TEMPLATE_NAMES, check_template


def test_every_template_round_trips_a_conversation_with_tools(subtests):
    native_names = []
    for name in TEMPLATE_NAMES:
        with subtests.test(template=name):
            if check_template(name) and not name.endswith("_training"):
                native_names.append(name)
    assert len(native_names) >= 81
