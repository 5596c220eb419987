import pytest

from tests.soak import soak


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "kills"), [(1, 8), (2, 5)])
def test_killed_runs_end_on_the_same_bits(tmp_path, processes, kills):
    pytest.importorskip("deepspeed")
    tally = soak(tmp_path, processes, kills)
    assert tally.kills == kills
    assert tally.torn_saves
