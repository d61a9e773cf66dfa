"""What the tests share: the oracle, the emulators, the pretend GPU and made-up checkpoints."""

import pytest

pytest.register_assert_rewrite("tests.support.expert_layer", "tests.support.groups")
