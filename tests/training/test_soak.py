import pytest

from tests.soak import soak


@pytest.mark.parametrize(("processes", "kills"), [(1, 8), (2, 5)])
def test_killed_runs_end_on_the_same_bits(tmp_path, processes, kills):
    pytest.importorskip("deepspeed")
    assert soak(tmp_path, processes, kills).kills == kills
